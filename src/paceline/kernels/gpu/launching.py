"""What the kernels' launches have in common."""

import torch
from torch import Tensor


def dense_rows(x: Tensor) -> Tensor:
    """A kernel takes any strides but the last."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def parts(size: int, each: int) -> int:
    return -(-size // each)


def power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << (size - 1).bit_length()
