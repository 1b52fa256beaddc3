"""Move tokens to their experts' rows and back. A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import power_of_two

_BLOCK = 2048


def sum_rows(rows: Tensor, places: Tensor, shares: Tensor | None) -> list[Tensor]:
    (tokens, top_k), width = places.shape, rows.shape[1]
    sums, block = rows.new_empty(tokens, width), min(power_of_two(width), _BLOCK)
    _sum[(tokens,)](*_dense(rows, places, shares), sums, top_k, width, block, num_warps=4)
    return [sums]


def spread_rows(
    x: Tensor,
    places: Tensor,
    shares: Tensor | None,
    results: Tensor | None,
    into: Tensor,
    dots: Tensor | None,
) -> None:
    (tokens, top_k), width = places.shape, x.shape[1]
    given, block = _dense(x, places, shares, results), min(power_of_two(width), _BLOCK)
    _spread[(tokens,)](*given, into, dots, top_k, width, block, num_warps=4)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


@triton.jit
def _sum(
    rows: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    sums: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    for start in range(0, WIDTH, BLOCK):
        column, total = start + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
        for choice in tl.static_range(TOP_K):
            row = tl.load(places + token * TOP_K + choice)
            values = tl.load(rows + row * WIDTH + column, column < WIDTH, 0).to(tl.float32)
            if shares is not None:
                values *= tl.load(shares + token * TOP_K + choice)
            total += values
        tl.store(sums + token * WIDTH + column, total, column < WIDTH)


@triton.jit
def _spread(
    x: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    results: tl.tensor,
    into: tl.tensor,
    dots: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    for choice in range(TOP_K):
        row, dot = tl.load(places + token * TOP_K + choice), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)
            mask = column < WIDTH
            values = tl.load(x + token * WIDTH + column, mask, 0).to(tl.float32)
            if results is not None:
                dot += values * tl.load(results + row * WIDTH + column, mask, 0).to(tl.float32)
            if shares is not None:
                values *= tl.load(shares + token * TOP_K + choice)
            tl.store(into + row * WIDTH + column, values, mask)
        if results is not None:
            tl.store(dots + token * TOP_K + choice, tl.sum(dot))
