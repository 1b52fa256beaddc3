"""What the kernels' launches have in common."""

from functools import cache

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


@cache
def processors(device: torch.device) -> int:
    is_interpreted = device.type != "cuda"
    return 1 if is_interpreted else torch.cuda.get_device_properties(device).multi_processor_count
