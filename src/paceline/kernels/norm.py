"""Root-mean-square normalisation over the last dimension."""

from typing import Any

import torch
from torch import Tensor

from paceline.kernels.function import Function, wide


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not x.is_cpu:  # PyTorch's is fused on a GPU, and a chain of small operations on a CPU
        return torch.nn.functional.rms_norm(x, weight.shape, weight.to(x.dtype), eps)
    return _RmsNorm.run(x, weight, eps)


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide(x.dtype))
        inverse_rms = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, inverse_rms, weight)
        return (x * inverse_rms).to(x.dtype).mul_(weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, inverse_rms, weight = ctx.saved_tensors
        normed, weight = x * inverse_rms, weight.to(x.dtype).to(inverse_rms.dtype)
        product = grad * normed
        weight_grad = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        # Normalising ignores a change along x itself, so take that part out of the gradient.
        along = (product @ weight).unsqueeze(-1)
        x_grad = torch.mul(grad, weight, out=product)
        x_grad.addcmul_(normed, along, value=-1 / len(weight))
        return x_grad.mul_(inverse_rms), weight_grad, None
