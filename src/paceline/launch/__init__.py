"""Start workers, watch them, and start them again."""
