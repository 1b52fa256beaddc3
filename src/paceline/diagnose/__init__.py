"""Read recordings of a run, and explain them."""
