"""Rotary position embedding. As in transformers, channel i is paired with i + rotary_dim / 2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.kernels.dispatch import kernel
from paceline.kernels.function import Function


class Rotation(NamedTuple):
    """RoPE's cosines and sines, each (tokens, rotary_dim / 2) and at least fp32."""

    cos: Tensor
    sin: Tensor


def rotate(q: Tensor, k: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """Apply RoPE to the first `rotary_dim` channels of q and k, (tokens, heads, head_dim)."""
    return _Rotate.run_pair(q, k, rotation.cos, rotation.sin)


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return tuple(apply_rope(q, k, cos, sin, 1))

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *apply_rope(q_grad, k_grad, cos, sin, -1), None, None


@kernel()
def apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: int) -> list[Tensor]:
    def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
        parts = [first * cos - second * sin, second * cos + first * sin, rest]
        return torch.cat(parts, -1).to(x.dtype)

    return [rotated(x, cos[:, None], direction * sin[:, None]) for x in (q, k)]


@apply_rope.on_cpu
def _apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: int) -> list[Tensor]:
    def rotated(x: Tensor) -> Tensor:
        if (width := 2 * cos.shape[1]) < x.shape[-1]:
            return torch.cat([rotated(x[..., :width]), x[..., width:]], -1)
        pairs: Tensor = x.unflatten(-1, (2, cos.shape[1]))
        result = pairs * cos[:, None, None]
        result[..., 0, :].addcmul_(pairs[..., 1, :], sin[:, None], value=-direction)
        result[..., 1, :].addcmul_(pairs[..., 0, :], sin[:, None], value=direction)
        return result.flatten(-2).to(x.dtype)

    return [rotated(q), rotated(k)]
