"""Devices, process groups, and the parts of PyTorch that are private or vary by version."""
