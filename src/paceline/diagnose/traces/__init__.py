"""Analyse PyTorch profiler traces."""
