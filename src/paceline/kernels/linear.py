"""A linear layer, with or without low-rank adapters on some of its outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.kernels.function import Function
from paceline.kernels.gradients import GradientSink
from paceline.kernels.matmul import matmul
from paceline.kernels.swiglu import swiglu, swiglu_backward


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
    *,
    gated: bool = False,
    sink: GradientSink | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for (tokens, inputs), in the type of `x`.

    If `gated`, the layer's input is `swiglu(x)`, which is then not kept for the backward pass.
    """
    a, b, outputs, scale = adapters or (None, None, (), 0.0)
    return _Linear.run(x, weight, bias, a, b, outputs, scale, gated, sink)


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any,
        given: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        outputs: Sequence[slice],
        scale: float,
        gated: bool,
        sink: GradientSink | None,
    ) -> Tensor:
        x = swiglu(given) if gated else given
        y = matmul(x, weight.to(x.dtype).T)
        if bias is not None:
            y += bias
        low = None
        if a is not None and b is not None:
            low = matmul(x, a.to(x.dtype).T).mul_(scale)
            for columns, part, b_part in _each_adapter(outputs, low, b.to(x.dtype)):
                y[:, columns].addmm_(part, b_part.T)
        needs_input = gated or weight.requires_grad or a is not None
        ctx.save_for_backward(given if needs_input else None, low)
        # Not saved, since the sink needs the parameter itself and saving may hand back a copy.
        ctx.parameters, ctx.options = (weight, a, b), (outputs, scale, gated, sink)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low = ctx.saved_tensors
        (weight, a, b), (outputs, scale, gated, sink) = ctx.parameters, ctx.options
        x_grad = matmul(grad, weight.to(grad.dtype))
        if low is not None:
            parts = list(_each_adapter(outputs, low, b.to(grad.dtype)))
            low_grad = torch.cat([grad[:, columns] @ b_part for columns, _, b_part in parts], 1)
            x_grad.addmm_(low_grad.mul_(scale), a.to(grad.dtype))
        if gated:
            x_grad, x = swiglu_backward(x_grad, x)

        weight_grad = a_grad = b_grad = None
        if low is not None:
            a_grad = matmul(low_grad.T, x)
            b_grad = torch.cat([matmul(part.T, grad[:, columns]).T for columns, part, _ in parts])
        if weight.requires_grad and sink is not None:
            sink.add_product(weight, grad, x)
        elif weight.requires_grad:
            weight_grad = matmul(grad.T, x)
        bias_grad = grad.sum(0) if ctx.needs_input_grad[2] else None
        return x_grad, weight_grad, bias_grad, a_grad, b_grad, None, None, None, None


def _each_adapter(
    outputs: Sequence[slice], low: Tensor, b: Tensor
) -> "zip[tuple[slice, Tensor, Tensor]]":
    sizes = [columns.stop - columns.start for columns in outputs]
    return zip(outputs, low.chunk(len(outputs), 1), b.split(sizes), strict=True)
