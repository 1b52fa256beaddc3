"""Helpers for launching Triton kernels."""

import torch
from torch import Tensor


def dense_rows(x: Tensor) -> Tensor:
    """Make the last dimension contiguous. The kernels accept any other strides."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def parts(size: int, each: int) -> int:
    return -(-size // each)


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
