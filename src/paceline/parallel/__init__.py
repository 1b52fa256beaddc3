"""Data, tensor, context, expert and pipeline parallelism."""
