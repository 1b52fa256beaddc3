"""Fused kernels on packed sequences, of shape (tokens, ...)."""
