"""Fused operations on flat runs of tokens."""
