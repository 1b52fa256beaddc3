"""Start workers."""
