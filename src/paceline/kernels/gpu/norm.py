"""RMSNorm. A program holds whole rows, and several of them if they are as narrow as a head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import dense_rows, parts, power_of_two
from paceline.runtime.backend import backend_of

_TILE = 4096
_PROGRAMS_EACH = 2  # in the backward pass, for each of the GPU's processors


def norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> list[Tensor]:
    x, shape = dense_rows(x), _Shape(x)
    y, inverse_rms = x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    total = None if residual is None else x.new_empty(x.shape)
    residual = None if residual is None else residual.contiguous()
    _forward[(shape.tiles,)](
        *(x, x.stride(0), x.stride(-2), residual, weight.contiguous(), y, inverse_rms, total),
        *(shape.rows, eps, offset),
        **shape.constants,
    )
    return [y, inverse_rms] if total is None else [y, inverse_rms, total]


def norm_backward(
    grad: Tensor,
    total_grad: Tensor | None,
    x: Tensor,
    inverse_rms: Tensor,
    weight: Tensor,
    offset: float,
    trains: bool,
) -> list[Tensor]:
    x, shape = dense_rows(x), _Shape(x)
    # Each program sums the weight's gradient over its own rows, so that every run rounds alike.
    most = _PROGRAMS_EACH * backend_of(x.device).processors
    programs = min(shape.tiles, most) if trains else shape.tiles
    sums = x.new_empty(programs, len(weight), dtype=torch.float32) if trains else None
    x_grad = x.new_empty(x.shape)
    total_grad = None if total_grad is None else total_grad.contiguous()
    _backward[(programs,)](
        *(x, x.stride(0), x.stride(-2), grad.contiguous(), total_grad, inverse_rms),
        *(weight.contiguous(), x_grad, sums, shape.rows, offset),
        **shape.constants,
    )
    return [x_grad] if sums is None else [x_grad, sums.sum(0)]


class _Shape:
    def __init__(self, x: Tensor) -> None:
        block = power_of_two(x.shape[-1])
        height = max(_TILE // block, 1)
        self.rows = x.numel() // x.shape[-1]
        self.tiles = parts(self.rows, height)
        self.constants = {
            "HEADS": self.rows // len(x),
            "WIDTH": x.shape[-1],
            "HEIGHT": height,
            "BLOCK": block,
            "num_warps": min(height * block // 512, 16),
        }


@triton.jit
def _forward(
    x: tl.tensor,
    token_stride: int,
    head_stride: int,
    residual: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    inverse_rms: tl.tensor,
    total: tl.tensor,
    rows: int,
    eps: float,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask, offsets = (row < rows) & (column < WIDTH), row * WIDTH + column
    start = row // HEADS * token_stride + row % HEADS * head_stride
    values = tl.load(x + start + column, mask, 0)
    if residual is not None:
        more = tl.load(residual + offsets, mask, 0)
        values = (values.to(tl.float32) + more.to(tl.float32)).to(values.dtype)
        tl.store(total + offsets, values, mask)
    gain = tl.load(weight + column, column < WIDTH, 0).to(values.dtype).to(tl.float32) + OFFSET
    exact = values.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(exact * exact, 1)[:, None] / WIDTH + tl.cast(eps, tl.float32))
    tl.store(inverse_rms + row, inverse, row < rows)
    tl.store(y + offsets, exact * inverse * gain, mask)


@triton.jit
def _backward(
    x: tl.tensor,
    token_stride: int,
    head_stride: int,
    grad: tl.tensor,
    total_grad: tl.tensor,
    inverse_rms: tl.tensor,
    weight: tl.tensor,
    x_grad: tl.tensor,
    sums: tl.tensor,
    rows: int,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0).to(x.dtype.element_ty)
    weight_grad = tl.zeros((HEIGHT, BLOCK), tl.float32)
    top = program * HEIGHT
    while top < rows:
        row = top + tl.arange(0, HEIGHT)[:, None]
        mask, offsets = (row < rows) & (column < WIDTH), row * WIDTH + column
        start = row // HEADS * token_stride + row % HEADS * head_stride
        inverse = tl.load(inverse_rms + row, row < rows, 0)
        normed = tl.load(x + start + column, mask, 0).to(tl.float32) * inverse
        upstream = tl.load(grad + offsets, mask, 0).to(tl.float32)
        if total_grad is not None:
            more = tl.load(total_grad + offsets, mask, 0)
        weight_grad += upstream * normed
        scaled = upstream * (gain.to(tl.float32) + OFFSET)
        result = (scaled - normed * (tl.sum(scaled * normed, 1)[:, None] / WIDTH)) * inverse
        if total_grad is not None:
            result += more.to(tl.float32)
        tl.store(x_grad + offsets, result, mask)
        top += tl.num_programs(0) * HEIGHT
    if sums is not None:
        tl.store(sums + program * WIDTH + column, tl.sum(weight_grad, 0)[None, :], column < WIDTH)
