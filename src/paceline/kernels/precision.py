"""The type in which kernels keep their sums."""

import torch


def wide(dtype: torch.dtype) -> torch.dtype:
    """fp32, unless the inputs are wider still."""
    return torch.promote_types(dtype, torch.float32)
