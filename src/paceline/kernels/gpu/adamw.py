"""The gradients' norm and AdamW, each in one launch for any number of tensors.

A table on the device has a row for each property of the tensors, such as their addresses. A program
finds its tensor there, and takes one block of it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.adamw import MIXERS
from paceline.kernels.gpu.launching import power_of_two
from paceline.runtime.backend import on_device

_BLOCK, _SUMMED_BLOCK = 2048, 8192
_MIXER_1, _MIXER_2 = (tl.constexpr(each) for each in MIXERS)


def sum_of_squares(tensors: list[Tensor]) -> list[Tensor]:
    table, programs = _table([tensors], _SUMMED_BLOCK)
    sums = tensors[0].new_empty(programs, dtype=torch.float32)
    _squares[(programs,)](table, tensors[0], sums, table.shape[1], _SUMMED_BLOCK, num_warps=8)
    return [sums.sum()]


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
    kept = (1 - lr * np.array(decays)).astype(np.float32).view(np.int32)
    lists = [weights, gradients, exp_avgs, exp_avg_sqs, into or weights]
    table, programs = _table(lists, _BLOCK, kept, seeds)
    _update[(programs,)](
        *(table, weights[0], gradients[0], exp_avgs[0], into[0] if into else None, divisor),
        *(lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, 1 - beta1, 1 - beta2, eps),
        *(clears, table.shape[1], _BLOCK),
        num_warps=8,
    )


def _table(lists: Sequence[list[Tensor]], block: int, *more: Any) -> tuple[Tensor, int]:
    """The table, and the number of blocks in all.

    Its rows are each tensor's first block, its size, whether all its addresses are multiples of 16,
    its address in each of the `lists`, and then `more`.
    """
    sizes = np.array([each.numel() for each in lists[0]])
    addresses = np.array([[each.data_ptr() for each in tensors] for tensors in lists])
    blocks = -(-sizes // block)
    rows = [blocks.cumsum() - blocks, sizes, (addresses % 16 == 0).all(0), *addresses, *more]
    table = np.full((len(rows), max(power_of_two(len(sizes)), 16)), blocks.sum())
    table[:, : len(sizes)] = rows
    return on_device(table, lists[0][0].device), int(blocks.sum())


@triton.jit
def _find(
    table: tl.tensor, TENSORS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's column, first element, elements left, and if its block is full."""
    program = tl.program_id(0)
    column = table + tl.sum((tl.load(table + tl.arange(0, TENSORS)) <= program).to(tl.int32)) - 1
    start = (program - tl.load(column)) * BLOCK
    left = tl.load(column + TENSORS) - start
    return column, start, left, (left >= BLOCK) & (tl.load(column + 2 * TENSORS) != 0)


@triton.jit
def _pointers(
    address: tl.tensor,
    like: tl.tensor,
    start: tl.tensor,
    IS_FULL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Pointers to a block. Only if it is full and aligned is it moved 16 bytes at a time."""
    first = tl.load(address).to(like.dtype) + start
    if IS_FULL:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


@triton.jit
def _squares(
    table: tl.tensor, like: tl.tensor, sums: tl.tensor, TENSORS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column, start, left, is_full = _find(table, TENSORS, BLOCK)
    if is_full:
        x = tl.load(_pointers(column + 3 * TENSORS, like, start, True, BLOCK)).to(tl.float32)
        total = tl.sum(x * x)
    else:
        pointers = _pointers(column + 3 * TENSORS, like, start, False, BLOCK)
        some = tl.load(pointers, tl.arange(0, BLOCK) < left, 0).to(tl.float32)
        total = tl.sum(some * some)
    tl.store(sums + tl.program_id(0), total)


@triton.jit
def _update(
    table: tl.tensor,
    weight: tl.tensor,
    gradient: tl.tensor,
    moment: tl.tensor,
    copy: tl.tensor,
    divisor: tl.tensor,
    step_size: float,
    root_correction: float,
    rate1: float,
    rate2: float,
    eps: float,
    CLEARS: tl.constexpr,
    TENSORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`weight`, `gradient`, `moment` and `copy` give only the types of the table's tensors."""
    column, start, left, is_full = _find(table, TENSORS, BLOCK)
    types = (weight, gradient, moment)
    rates = (tl.load(divisor), step_size, root_correction, rate1, rate2, eps)
    if is_full:
        _update_block(column, start, None, types, copy, rates, CLEARS, TENSORS, BLOCK)
    else:
        mask = tl.arange(0, BLOCK) < left
        _update_block(column, start, mask, types, copy, rates, CLEARS, TENSORS, BLOCK)


@triton.jit
def _update_block(
    column: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    types: tl.tuple,
    copy: tl.tensor,
    rates: tl.tuple,
    CLEARS: tl.constexpr,
    TENSORS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    divisor, step_size, root_correction, rate1, rate2, eps = rates
    is_full: tl.constexpr = mask is None
    gradients = _pointers(column + 4 * TENSORS, types[1], start, is_full, BLOCK)
    if tl.abs(divisor) < float("inf"):
        weights = _pointers(column + 3 * TENSORS, types[0], start, is_full, BLOCK)
        firsts = _pointers(column + 5 * TENSORS, types[2], start, is_full, BLOCK)
        seconds = _pointers(column + 6 * TENSORS, types[2], start, is_full, BLOCK)
        gradient = tl.load(gradients, mask).to(tl.float32) / divisor
        first = tl.load(firsts, mask).to(tl.float32)
        second = tl.load(seconds, mask).to(tl.float32)
        weight = tl.load(weights, mask).to(tl.float32)
        first += rate1 * (gradient - first)
        second += rate2 * (gradient * gradient - second)
        weight *= tl.load(column + 8 * TENSORS).to(tl.int32).to(tl.float32, bitcast=True)
        weight -= step_size * first / (tl.sqrt(second) * root_correction + eps)

        seed = (tl.load(column + 9 * TENSORS) + start).to(tl.uint32)
        noise = _hashed(seed + tl.arange(0, BLOCK).to(tl.uint32))
        _store(weights, weight, noise, mask)
        _store(firsts, first, noise >> 16, mask)
        _store(seconds, second, _hashed(noise), mask)
        if copy is not None:
            bits = weight.to(tl.uint32, bitcast=True)
            to_nearest_even = 0x7FFF + ((bits >> 16) & 1)
            copies = _pointers(column + 7 * TENSORS, copy, start, is_full, BLOCK)
            _store(copies, weight, to_nearest_even, mask)
    if CLEARS:
        tl.store(gradients, tl.zeros((BLOCK,), tl.float32), mask)


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, noise: tl.tensor, mask: tl.tensor) -> None:
    """bf16 is the upper half of an fp32, into which the noise's lower 16 bits may carry."""
    if pointers.dtype.element_ty == tl.bfloat16:
        bits = (values.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) >> 16
        tl.store(pointers, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(pointers, values, mask)


@triton.jit
def _hashed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full((), _MIXER_1, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full((), _MIXER_2, tl.uint32)
    return x ^ (x >> 16)
