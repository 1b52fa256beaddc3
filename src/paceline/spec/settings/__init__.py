"""A run's settings: their schema, their file, and the checks between them."""
