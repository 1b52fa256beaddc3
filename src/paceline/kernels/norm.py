"""RMSNorm over the last dimension, alone or fused with a residual add."""

from typing import Any

import torch
from torch import Tensor

from paceline.kernels.dispatch import kernel
from paceline.kernels.function import Function, wide


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """RMSNorm of (tokens, width) or (tokens, heads, width), with the gain `weight + offset`."""
    return _RmsNorm.run(x, weight, eps, offset)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum.

    Without a `residual` the sum is `x`, whose two gradients are then added within the norm too.
    """
    return _AddRmsNorm.run_pair(x, residual, weight, eps, offset)


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        y, inverse_rms = norm_forward(x, None, weight, eps, offset)
        ctx.offset = offset
        ctx.save_for_backward(x, inverse_rms, weight)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad, None, ctx.needs_input_grad[1]), None, None


class _AddRmsNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        y, inverse_rms, *added = norm_forward(x, residual, weight, eps, offset)
        total, ctx.offset = added[0] if added else x.detach(), offset
        ctx.save_for_backward(total, inverse_rms, weight)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # the last norm's sum is not used
        return y, total

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, total_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        x_grad, weight_grad = total_grad, None
        if grad is not None:
            x_grad, weight_grad = _gradients(ctx, grad, total_grad, ctx.needs_input_grad[2])
        return x_grad, x_grad if ctx.needs_input_grad[1] else None, weight_grad, None, None


def _gradients(
    ctx: Any, grad: Tensor, total_grad: Tensor | None, trains: bool
) -> tuple[Tensor, Tensor | None]:
    x, inverse_rms, weight = ctx.saved_tensors
    gradients = norm_backward(grad, total_grad, x, inverse_rms, weight, ctx.offset, trains)
    return gradients[0], gradients[1] if trains else None


@kernel(shared=["weight"])
def norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> list[Tensor]:
    """The result, 1 / RMS, and the sum if there is a residual."""
    total = x if residual is None else x + residual
    exact = total.to(wide(x.dtype))
    inverse_rms = (exact.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = (exact * inverse_rms * _gain(weight, offset, x)).to(x.dtype)
    return [y, inverse_rms] if residual is None else [y, inverse_rms, total]


@norm_forward.on_cpu
def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> list[Tensor]:
    total = x if residual is None else x + residual
    length: Tensor = torch.linalg.vector_norm(total, dim=-1, keepdim=True, dtype=wide(x.dtype))
    floor = torch.full((), eps, dtype=length.dtype, device=x.device)
    inverse_rms = floor.addcmul(length, length, value=1 / x.shape[-1]).rsqrt_()
    y = (total * inverse_rms).mul_(_gain(weight, offset, x)).to(x.dtype)
    return [y, inverse_rms] if residual is None else [y, inverse_rms, total]


@kernel(shared=["weight"], launches=lambda *given: 1 + given[-1])
def norm_backward(
    grad: Tensor,
    total_grad: Tensor | None,
    x: Tensor,
    inverse_rms: Tensor,
    weight: Tensor,
    offset: float,
    trains: bool,
) -> list[Tensor]:
    """The gradient of `x` plus `total_grad`, and that of the weight if it trains."""
    normed = x * inverse_rms
    scaled = grad.to(normed.dtype) * _gain(weight, offset, x)
    # Normalizing ignores a change along x itself, so take that part out of the gradient.
    x_grad = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * inverse_rms
    x_grad = (x_grad if total_grad is None else x_grad + total_grad).to(x.dtype)
    return [x_grad, (grad * normed).flatten(0, -2).sum(0)] if trains else [x_grad]


@norm_backward.on_cpu
def _backward(
    grad: Tensor,
    total_grad: Tensor | None,
    x: Tensor,
    inverse_rms: Tensor,
    weight: Tensor,
    offset: float,
    trains: bool,
) -> list[Tensor]:
    normed, weight = x * inverse_rms, _gain(weight, offset, x).to(inverse_rms.dtype)
    product = grad * normed
    weight_grad = [product.flatten(0, -2).sum(0)] if trains else []
    along = (product @ weight).unsqueeze(-1)
    x_grad = torch.mul(grad, weight, out=product)
    x_grad.addcmul_(normed, along, value=-1 / len(weight)).mul_(inverse_rms)
    return [(x_grad if total_grad is None else x_grad.add_(total_grad)).to(x.dtype), *weight_grad]


def _gain(weight: Tensor, offset: float, x: Tensor) -> Tensor:
    """The weight is first rounded to the type of `x`, as it would be if FSDP had gathered it."""
    rounded = weight.to(x.dtype)
    return rounded.to(wide(x.dtype)) + offset if offset else rounded
