"""Analyse snapshots of PyTorch's CUDA caching allocator."""
