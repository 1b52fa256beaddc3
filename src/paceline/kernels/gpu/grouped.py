"""Grouped GEMMs that read the group sizes on the device. Each program computes one tile.

The strides are not annotated as `int`, which would keep Triton from building for those that are 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import parts, power_of_two

_STAGES = 2 if torch.version.hip else 3  # AMD's GPUs have less shared memory


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    ends: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    (rows, m), n, groups = a.shape, b.shape[-1], len(ends)
    tile, depth = (64, 16) if a.itemsize == 4 else (128, 128 // a.itemsize)
    options = {"M": m, "N": n, "TILE": tile, "DEPTH": depth, "num_warps": 8, "num_stages": _STAGES}
    given = (a, *a.stride(), b, *b.stride(), ends, a_scale, b_scale)
    if b.ndim == 3:
        result = a.new_empty(rows, n, dtype=dtype)
        most_tiles = rows // tile + groups  # each group's last may be part empty
        grid = (most_tiles * parts(n, tile),)
        _by_rows[grid](*given, result, groups, power_of_two(groups), **options)
    else:
        result = a.new_empty(groups, m, n, dtype=dtype)
        _over_rows[(parts(m, tile) * parts(n, tile), groups)](*given, result, **options)
    return [result]


@triton.jit
def _add_product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if left.dtype == tl.float32:  # by default it would be rounded to TF32
        total = tl.dot(left, right, total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def _by_rows(
    a: tl.tensor,
    a_row_stride: tl.tensor,
    a_stride: tl.tensor,
    b: tl.tensor,
    b_group_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_stride: tl.tensor,
    ends: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    result: tl.tensor,
    groups: int,
    GROUPS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across: tl.constexpr = (N + TILE - 1) // TILE
    tile, each = tl.program_id(0) // across, tl.arange(0, GROUPS)
    stops = tl.load(ends + each, each < groups, 0)
    starts = tl.load(ends + each - 1, (each > 0) & (each < groups), 0)
    tiles = (stops - starts + TILE - 1) // TILE
    before = tl.cumsum(tiles, 0) - tiles
    is_own = (before <= tile) & (tile < before + tiles)
    stop = tl.sum(tl.where(is_own, stops, 0))
    if stop > 0:
        group = tl.sum(tl.where(is_own, each, 0)).to(tl.int64)
        top = tl.sum(tl.where(is_own, starts + (tile - before) * TILE, 0))
        row = (top + tl.arange(0, TILE)).to(tl.int64)[:, None]
        column = (tl.program_id(0) % across * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
        inner = tl.arange(0, DEPTH)
        left = a + row * a_row_stride + inner[None, :] * a_stride
        right = b + group * b_group_stride + inner[:, None] * b_row_stride + column * b_stride
        total = tl.zeros((TILE, TILE), tl.float32)
        for done in range(0, M, DEPTH):
            x = tl.load(left, (row < stop) & (inner[None, :] < M - done), 0.0)
            y = tl.load(right, (inner[:, None] < M - done) & (column < N), 0.0)
            total = _add_product(x, y, total)
            left, right = left + DEPTH * a_stride, right + DEPTH * b_row_stride
        if a_scale is not None:
            total *= tl.load(a_scale + row, row < stop, 0)
            total *= tl.load(b_scale + group * N + column, column < N, 0)
        tl.store(result + row * N + column, total, (row < stop) & (column < N))


@triton.jit
def _over_rows(
    a: tl.tensor,
    a_row_stride: tl.tensor,
    a_stride: tl.tensor,
    b: tl.tensor,
    b_row_stride: tl.tensor,
    b_stride: tl.tensor,
    ends: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    result: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across: tl.constexpr = (N + TILE - 1) // TILE
    group = tl.program_id(1).to(tl.int64)
    start, stop = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    if a_scale is not None:  # in float8 the groups are padded, so rows move 16 bytes at a time
        start, stop = start // 16 * 16, stop // 16 * 16
    line = (tl.program_id(0) // across * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    inner = tl.arange(0, DEPTH)
    row = start.to(tl.int64) + inner
    left = a + line * a_stride + row[None, :] * a_row_stride
    right = b + row[:, None] * b_row_stride + column * b_stride
    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(start, stop, DEPTH):
        x = tl.load(left, (line < M) & (inner[None, :] < stop - done), 0.0)
        y = tl.load(right, (inner[:, None] < stop - done) & (column < N), 0.0)
        total = _add_product(x, y, total)
        left, right = left + DEPTH * a_row_stride, right + DEPTH * b_row_stride
    if a_scale is not None:
        total *= tl.load(a_scale + line, line < M, 0) * tl.load(b_scale + column, column < N, 0)
    tl.store(result + (group * M + line) * N + column, total, (line < M) & (column < N))
