"""Choose the examples of each step, and pack them into micro-batches."""
