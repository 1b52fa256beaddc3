"""RoPE alone: the fused kernel of `qkv`, without its norms."""

from torch import Tensor

from paceline.kernels.gpu.qkv import norm_and_rotate


def apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: int) -> list[Tensor]:
    return norm_and_rotate(q, k, None, None, None, cos, sin, 0.0, 0.0, direction)
