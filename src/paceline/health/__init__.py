"""Find what is slow, and choose what to do about it. Nothing here loads torch."""
