"""Run the GPU path without a GPU, on fake tensors, and count what it would launch."""
