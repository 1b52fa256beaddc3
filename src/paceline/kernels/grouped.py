"""A linear layer for each of several experts, as one grouped matmul."""

from typing import Any

from torch import Tensor
from torch.nn.functional import grouped_mm

from paceline.kernels.dispatch import opaque
from paceline.kernels.function import Function
from paceline.kernels.glu import swiglu, swiglu_backward
from paceline.kernels.gradients import GradientSink
from paceline.kernels.packing import Packing, values_of


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    *,
    gated: bool = False,
    sink: GradientSink | None = None,
    packing: Packing | None = None,
) -> Tensor:
    """Like `linear`, with `weight` a stack of (experts * outputs, inputs).

    The rows of `x` are in order of expert, and the int32 `ends` say where each expert's end.
    """
    return _GroupedLinear.run(x, weight, ends, gated, sink, packing)


class _GroupedLinear(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        ends: Tensor,
        gated: bool,
        sink: GradientSink | None,
        packing: Packing | None,
    ) -> Tensor:
        ctx.save_for_backward(x, ends)
        ctx.weight, ctx.gated, ctx.sink, ctx.packing = weight, gated, sink, packing
        each = values_of(weight, packing, x).unflatten(0, (len(ends), -1))
        return _product(swiglu(x) if gated else x, each.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, ends), weight, grad = ctx.saved_tensors, ctx.weight, grad.contiguous()
        each = values_of(weight, ctx.packing, grad).unflatten(0, (len(ends), -1))
        x_grad = _product(grad, each, ends)
        del each
        if ctx.gated:
            x_grad, x = swiglu_backward(x_grad, x)

        def weight_grad() -> Tensor:
            return _product(grad.T, x, ends).flatten(0, 1)

        if weight.requires_grad and ctx.sink is None:
            return x_grad, weight_grad(), None, None, None, None
        if weight.requires_grad:
            ctx.sink.add(weight, weight_grad)
        return x_grad, None, None, None, None, None


def _product(x: Tensor, each: Tensor, ends: Tensor) -> Tensor:
    return _grouped_matmul(x, each, ends)[0]


def _empty_product(a: Tensor, b: Tensor, ends: Tensor) -> list[Tensor]:
    return [a.new_empty(*ends.shape * (b.ndim == 2), a.shape[0], b.shape[-1])]


@opaque(_empty_product)  # the compiler takes PyTorch's in bf16 only
def _grouped_matmul(a: Tensor, b: Tensor, ends: Tensor) -> list[Tensor]:
    # A rank may be sent no token at all, and the kernel refuses the strides of an empty matrix.
    return [grouped_mm(a, b, offs=ends) if a.numel() else _empty_product(a, b, ends)[0].zero_()]
