"""Rotary positions. As in Hugging Face's weights, channel i is paired with i + head_dim / 2."""

from typing import Any, NamedTuple

from torch import Tensor

from paceline.kernels.function import Function


class Rotation(NamedTuple):
    """Each is (tokens, 1, head_dim / 2), and at least fp32: bf16 cannot tell 256 from 257."""

    cos: Tensor
    sin: Tensor


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn each pair of channels of (tokens, heads, head_dim) by its token's angle."""
    return _Rotate.run(x, *rotation)


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    pairs: Tensor = x.unflatten(-1, (2, -1))
    turned = pairs * cos.unsqueeze(-2)
    turned[..., 0, :].addcmul_(pairs[..., 1, :], sin, value=-direction)
    turned[..., 1, :].addcmul_(pairs[..., 0, :], sin, value=direction)
    return turned.flatten(-2).to(x.dtype)
