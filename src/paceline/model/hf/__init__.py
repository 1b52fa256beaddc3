"""Run a model on transformers' own modules."""
