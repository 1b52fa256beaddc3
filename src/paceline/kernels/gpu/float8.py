"""Cast a matrix to float8: one pass for the amax, and one that writes both layouts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.float8 import MULTIPLE, top_bits
from paceline.kernels.gpu.launching import dense_rows, parts

_HEIGHT, _BLOCK = 64, 64


def to_float8(
    x: Tensor, dtype: torch.dtype, by_row: bool, plain: bool, transposed: bool
) -> list[Tensor]:
    x, (rows, width) = dense_rows(x), (parts(size, MULTIPLE) * MULTIPLE for size in x.shape)
    grid = (parts(rows, _HEIGHT) * parts(width, _BLOCK),)
    matrix = (x, x.stride(0), *x.shape, rows, width)
    constants = {"BY_ROW": by_row, "HEIGHT": _HEIGHT, "BLOCK": _BLOCK, "num_warps": 8}
    largest = x.new_zeros(rows + width if by_row else 1, dtype=torch.int32)
    _largest[grid](*matrix, largest, plain, transposed, **constants)

    def operand(wanted: bool, rows: int, width: int) -> list[Tensor | None]:
        if not wanted:
            return [None, None]
        scale = x.new_empty(rows if by_row else 1, 1, dtype=torch.float32)
        return [x.new_empty(rows, width, dtype=dtype), scale]

    results = operand(plain, rows, width) + operand(transposed, width, rows)
    tally = x.new_zeros(3, dtype=torch.int64)
    _round[grid](*matrix, largest, *results, tally, top_bits(dtype), **constants)
    return [*(each for each in results if each is not None), tally]


@triton.jit
def _tile(
    x: tl.tensor,
    stride: int,
    real_rows: int,
    real_width: int,
    width: int,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    column = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = (row[:, None] < real_rows) & (column[None, :] < real_width)
    values = tl.load(x + row[:, None] * stride + column[None, :], mask, 0)
    return values.to(tl.float32), row, column


@triton.jit
def _magnitude(values: tl.tensor) -> tl.tensor:
    """|x| as int32 bits, which sort like the floats, with infinity and NaN at the top."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _largest(
    x: tl.tensor,
    stride: int,
    real_rows: int,
    real_width: int,
    rows: int,
    width: int,
    largest: tl.tensor,
    PLAIN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BY_ROW: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    values, row, column = _tile(x, stride, real_rows, real_width, width, HEIGHT, BLOCK)
    bits = _magnitude(values)
    if not BY_ROW:
        tl.atomic_max(largest, tl.max(bits), sem="relaxed")
    if BY_ROW and PLAIN:
        tl.atomic_max(largest + row, tl.max(bits, 1), row < rows, sem="relaxed")
    if BY_ROW and TRANSPOSED:
        tl.atomic_max(largest + rows + column, tl.max(bits, 0), column < width, sem="relaxed")


@triton.jit
def _round(
    x: tl.tensor,
    stride: int,
    real_rows: int,
    real_width: int,
    rows: int,
    width: int,
    largest: tl.tensor,
    plain: tl.tensor,
    plain_scale: tl.tensor,
    transposed: tl.tensor,
    transposed_scale: tl.tensor,
    tally: tl.tensor,
    top: int,
    BY_ROW: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    values, row, column = _tile(x, stride, real_rows, real_width, width, HEIGHT, BLOCK)
    row, column = row[:, None], column[None, :]
    mask = (row < rows) & (column < width)
    # A tile has fewer than 2**15 values, so one sum serves for both counts.
    faults, layouts = tl.zeros((HEIGHT, BLOCK), tl.int32), 0
    if plain is not None:
        line = row if BY_ROW else tl.zeros((1, 1), tl.int32)
        factor = _factor(largest, plain_scale, line, rows, tl.min(column, 1)[:, None], top)
        faults += _write(plain + row * width + column, values, factor, mask)
        layouts += 1
    if transposed is not None:
        line = column if BY_ROW else tl.zeros((1, 1), tl.int32)
        largest += rows * BY_ROW
        factor = _factor(largest, transposed_scale, line, width, tl.min(row, 0)[:, None], top)
        faults += _write(transposed + column * rows + row, values, factor, mask)
        layouts += 1
    both = tl.sum(faults)
    if tl.program_id(0) == 0:
        tl.store(tally, tl.cast(real_rows, tl.int64) * real_width * layouts)
    if both != 0:
        tl.atomic_add(tally + 1, (both & 0xFFFF).to(tl.int64), sem="relaxed")
    if both > 0xFFFF:
        tl.atomic_add(tally + 2, (both >> 16).to(tl.int64), sem="relaxed")


@triton.jit
def _factor(
    largest: tl.tensor, scales: tl.tensor, line: tl.tensor, lines: int, start: tl.tensor, top: int
) -> tl.tensor:
    """1 / scale for each of these lines, or 0 if not finite. A tile at their start stores it."""
    bits = tl.load(largest + line, line < lines, 0)
    exponent = tl.minimum(tl.maximum(((bits - top + 0x7FFFFF) >> 23) + 127, 1), 253)
    is_finite = bits < 0x7F800000
    scale = tl.where(is_finite, exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)
    tl.store(scales + line, scale, (line < lines) & (start == 0))
    return tl.where(is_finite, (254 - exponent) << 23, 0).to(tl.float32, bitcast=True)


@triton.jit
def _write(pointers: tl.tensor, values: tl.tensor, factor: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Cast and store. Return 1 for a value that underflowed, and 2**16 if it is not finite."""
    is_finite = _magnitude(values) < 0x7F800000
    scaled = tl.where(is_finite, values, 0) * factor
    rounded = scaled.to(pointers.dtype.element_ty)
    tl.store(pointers, rounded, mask)
    is_lost = ((rounded.to(tl.uint8, bitcast=True) & 0x7F) == 0) & (scaled != 0)
    return tl.where(is_finite, is_lost.to(tl.int32), 1 << 16)
