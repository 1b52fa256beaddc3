"""The optimizer's fused kernels: the gradient norm and AdamW, each one pass over all weights.

AdamW's pass also clips, writes the weights' 16-bit copies and clears the gradients. It computes in
fp32, and rounds stochastically into any weight or moment that is held in bf16.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from paceline.kernels.dispatch import kernel

MIXERS = (0x7FEB352D, 0x846CA68B)
"""The multipliers of Chris Wellons's `lowbias32`, a hash of 32 bits."""

_ROUNDED_AT_ONCE = 1 << 18
_SAMPLE_SIZES = (8200, 37)


def _sample(*arguments: Any) -> list[Any]:
    """Test arguments: two tensors in each list, one of which spans several Triton blocks."""
    return [
        [x[0].new_empty(n) if isinstance(x[0], Tensor) else x[0] for n in _SAMPLE_SIZES]
        if isinstance(x, list) and x
        else x
        for x in arguments
    ]


@kernel(sample=_sample, launches=lambda _: 3)
def sum_of_squares(tensors: list[Tensor]) -> list[Tensor]:
    """The fp32 sum of squares of contiguous tensors of one dtype."""
    # A CPU takes one long norm on one thread, and with an error of up to 1e-3. Rows avoid both.
    rows = [torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).reshape(-1) for x in tensors]
    return [torch.cat(rows).square().sum()]


@kernel(
    mutates=["weights", "gradients", "exp_avgs", "exp_avg_sqs", "into"],
    positive=["exp_avg_sqs", "divisor"],
    fake=lambda *_: None,
    sample=lambda *given: [*_sample(*given[:-1]), True],  # only cleared gradients can be compared
    launches=lambda *_: 2,  # with the copy of the table of addresses
)
def adamw_update(
    weights: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    into: list[Tensor],
    divisor: Tensor,
    decays: list[float],
    seeds: list[int],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: float,
    clears: bool,
) -> None:
    """One AdamW step. Each list has an entry per weight; `into` (16-bit copies) may be empty.

    The gradients are divided by the scalar `divisor`. If that is not finite, the gradients are
    cleared and nothing else changes. `step` counts from 1. Element i of a weight is rounded by a
    hash of its 32-bit seed plus i. Unless it `clears` them, the gradients are left undefined.
    """
    options = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "grad_scale": divisor}
    options["found_inf"] = (~divisor.isfinite()).float()
    each_weight = list(zip(weights, gradients, exp_avgs, exp_avg_sqs, strict=True))
    if all(each.dtype == torch.float32 for each in each_weight[0]):
        for decay in {*decays}:
            alike = [each for each, own in zip(each_weight, decays, strict=True) if own == decay]
            _torch_adamw(alike, step, weight_decay=decay, **options)
    else:
        for tensors, decay, seed in zip(each_weight, decays, seeds, strict=True):
            parts = zip(*(x.view(-1).split(_ROUNDED_AT_ONCE) for x in tensors), strict=True)
            for number, held in enumerate(parts):
                exact = tuple(each.float() for each in held)
                _torch_adamw([exact], step, weight_decay=decay, **options)
                _round_back(held, exact, seed + number * _ROUNDED_AT_ONCE)
    if into:
        torch._foreach_copy_(into, weights)
    if clears:
        torch._foreach_zero_(gradients)


def _torch_adamw(group: Sequence[tuple[Tensor, ...]], step: float, **options: Any) -> None:
    weights, gradients, exp_avgs, exp_avg_sqs = map(list, zip(*group, strict=True))
    steps = list(torch.full((len(group),), step - 1, device=weights[0].device))
    options |= {"fused": True, "amsgrad": False, "maximize": False}
    adamw(weights, gradients, exp_avgs, exp_avg_sqs, [], steps, **options)


def _round_back(held: tuple[Tensor, ...], exact: tuple[Tensor, ...], seed: int) -> None:
    """Round the weight and the two moments stochastically into `held`, where that is bf16."""
    places = torch.arange(len(held[0]), dtype=torch.int32, device=held[0].device)
    first = _hashed(places.add_(_signed(seed)))
    for number, noise in ((0, first), (2, first >> 16), (3, _hashed(first.clone()))):
        if held[number].dtype == torch.bfloat16:
            # bf16 is the upper half of an fp32. The noise carries into it with the right chance.
            bits = exact[number].view(torch.int32).add_(noise & 0xFFFF)
            held[number].view(torch.int16).copy_(bits.bitwise_right_shift_(16))


def _hashed(x: Tensor) -> Tensor:
    """Hash in place. The masks turn int32's arithmetic shifts into logical ones."""
    x.bitwise_xor_(x >> 16 & 0xFFFF).mul_(_signed(MIXERS[0]))
    x.bitwise_xor_(x >> 15 & 0x1FFFF).mul_(_signed(MIXERS[1]))
    return x.bitwise_xor_(x >> 16 & 0xFFFF)


def _signed(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
