"""The short causal convolution of a linear attention layer, with its SiLU, on packed documents."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from paceline.kernels.dispatch import kernel
from paceline.kernels.function import Function, wide

_SAMPLE_LENGTHS = [70, 2, 9]


def causal_conv(x: Tensor, weight: Tensor, lengths: list[int]) -> Tensor:
    """Convolve each channel of `x` (tokens, channels) with its row of `weight` (channels, width).

    A token sees itself and the `width - 1` before it in its own document.
    """
    return _CausalConv.run(x, weight, lengths)


class _CausalConv(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, lengths: list[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.lengths = lengths
        return conv_forward(x, weight, lengths)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), trains = ctx.saved_tensors, ctx.needs_input_grad[1]
        x_grad, *weight_grad = conv_backward(grad, x, weight, ctx.lengths, trains)
        return x_grad, weight_grad[0] if trains else None, None


def _sample(*arguments: Any) -> list[Any]:
    """Test arguments: documents that are longer and shorter than a block and than the width."""
    place = next(n for n, each in enumerate(arguments) if isinstance(each, list))
    rows = [x.new_empty(sum(_SAMPLE_LENGTHS), x.shape[1]) for x in arguments[: place - 1]]
    return [*rows, arguments[place - 1], _SAMPLE_LENGTHS, *arguments[place + 1 :]]


@kernel(fake=lambda x, *_: [x.new_empty(x.shape)], sample=_sample)
def conv_forward(x: Tensor, weight: Tensor, lengths: list[int]) -> list[Tensor]:
    y, taps = x.new_empty(x.shape), _taps(weight)
    for own, into in zip(x.split(lengths), y.split(lengths), strict=True):
        into.copy_(silu(_convolved(own, taps), inplace=True))
    return [y]


def _empty_gradients(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (x, weight)[: 1 + rest[-1]]]


@kernel(fake=_empty_gradients, sample=_sample, launches=lambda *_: 4)
def conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, lengths: list[int], trains: bool
) -> list[Tensor]:
    """The gradient of `x`, and that of the weight if it trains."""
    x_grad, taps = x.new_empty(x.shape), _taps(weight)
    taps_grad = torch.zeros_like(taps)
    for upstream, own, into in zip(*(t.split(lengths) for t in (grad, x, x_grad)), strict=True):
        inner = torch.ops.aten.silu_backward(upstream.to(taps.dtype), _convolved(own, taps))
        total = inner * taps[0]
        for back in range(1, min(len(taps), len(own))):
            total[:-back].addcmul_(inner[back:], taps[back])
        into.copy_(total)
        for back in range(min(len(taps), len(own)) if trains else 0):
            taps_grad[back] += (inner[back:] * own[: len(own) - back]).sum(0)
    return [x_grad, taps_grad.flip(0).T.to(weight.dtype)] if trains else [x_grad]


def _taps(weight: Tensor) -> Tensor:
    """(width, channels) in the accumulation dtype, where row n is for the token n places back."""
    return weight.T.flip(0).to(wide(weight.dtype)).contiguous()


def _convolved(x: Tensor, taps: Tensor) -> Tensor:
    y = x * taps[0]
    for back in range(1, min(len(taps), len(x))):
        y[back:].addcmul_(x[:-back], taps[back])
    return y
