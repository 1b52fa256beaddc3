"""Launch workers, monitor them, and restart them after a fault."""
