"""A linear layer, with or without low-rank adapters on some of its outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.kernels.gradients import GradientSink
from paceline.kernels.matmul import add_matmul, matmul


class Adapters(NamedTuple):
    """LoRA for several layers that were merged into one, and so share their input."""

    a: Tensor
    """(adapters * rank, inputs)"""
    b: Tensor
    """(all adapted outputs, rank)"""
    outputs: Sequence[slice]
    """For each adapter, the outputs of the merged layer that it adds to."""
    scale: float


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    adapters: Adapters | None = None,
    sink: GradientSink | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for (tokens, inputs), in the type of `x`."""
    a, b, outputs, scale = adapters or (None, None, (), 0.0)
    y: Tensor = _Linear.apply(x, weight, bias, a, b, outputs, scale, sink)
    return y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        outputs: Sequence[slice],
        scale: float,
        sink: GradientSink | None,
    ) -> Tensor:
        y = matmul(x, weight.to(x.dtype).T)
        if bias is not None:
            y += bias
        low = None
        if a is not None and b is not None:
            low = (x @ a.to(x.dtype).T).mul_(scale)
            for columns, part, b_part in _each_adapter(outputs, low, b.to(x.dtype)):
                y[:, columns].addmm_(part, b_part.T)
        needs_input = weight.requires_grad or a is not None
        ctx.save_for_backward(x if needs_input else None, low)
        # Not saved, since the sink needs the parameter itself and saving may hand back a copy.
        ctx.parameters, ctx.options = (weight, a, b), (outputs, scale, sink)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low = ctx.saved_tensors
        (weight, a, b), (outputs, scale, sink) = ctx.parameters, ctx.options
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_grad = weight_grad = a_grad = b_grad = None
        if low is not None:
            parts = list(_each_adapter(outputs, low, b.to(grad.dtype)))
            b_grad = torch.cat([grad[:, columns].T @ part for columns, part, _ in parts])
            low_grad = torch.cat([grad[:, columns] @ b_part for columns, _, b_part in parts], 1)
            a_grad = low_grad.mul_(scale).T @ x
            x_grad = low_grad @ a.to(grad.dtype) if needs_x else None
        if needs_x:
            x_grad = add_matmul(x_grad, grad, weight.to(grad.dtype))
        if needs_weight and sink is not None:
            sink.add_product(weight, grad, x)
        elif needs_weight:
            weight_grad = matmul(grad.T, x)
        bias_grad = grad.sum(0) if needs_bias else None
        return x_grad, weight_grad, bias_grad, a_grad, b_grad, None, None, None


def _each_adapter(
    outputs: Sequence[slice], low: Tensor, b: Tensor
) -> "zip[tuple[slice, Tensor, Tensor]]":
    sizes = [columns.stop - columns.start for columns in outputs]
    return zip(outputs, low.chunk(len(outputs), 1), b.split(sizes), strict=True)
