"""The gated activations. A program takes a block of one token's channels."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import dense_rows, parts

_BLOCK = 1024


def glu_forward(
    gate: Tensor, up: Tensor, is_gelu: bool, limit: float, alpha: float
) -> list[Tensor]:
    gate, up, (rows, width) = dense_rows(gate), dense_rows(up), gate.shape
    product = gate.new_empty(rows, width)
    _forward[(rows * parts(width, _BLOCK),)](
        *(gate, gate.stride(0), up, up.stride(0), product, is_gelu, limit, alpha, width, _BLOCK),
        num_warps=4,
    )
    return [product]


def glu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool, limit: float, alpha: float, merged: bool
) -> list[Tensor]:
    grad, gate, up, (rows, width) = dense_rows(grad), dense_rows(gate), dense_rows(up), gate.shape
    first, second = gate.new_empty(rows, width * (1 + merged)), gate.new_empty(rows, width)
    gate_grad, up_grad, product = (*first.chunk(2, 1), second) if merged else (first, second, None)
    _backward[(rows * parts(width, _BLOCK),)](
        *(grad, grad.stride(0), gate, gate.stride(0), up, up.stride(0)),
        *(gate_grad, up_grad, first.stride(0), product, is_gelu, limit, alpha, width, _BLOCK),
        num_warps=4,
    )
    return [first, second]


@triton.jit
def _offsets(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    return row, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _activated(
    x: tl.tensor, IS_GELU: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative. Each is `x * sigmoid(u)`, as 1 + tanh is a sigmoid."""
    u, steepness = x, 1.0
    if LIMIT > 0:
        x = tl.where(x > LIMIT, LIMIT, x)
        u, steepness = ALPHA * x, ALPHA
    if IS_GELU:
        root: tl.constexpr = 1.5957691216057308  # of 8 / pi
        u, steepness = root * x * (1 + 0.044715 * x * x), root * (1 + 3 * 0.044715 * x * x)
    sigmoid = tl.sigmoid(u)
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * steepness


@triton.jit
def _clamped(up: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1


@triton.jit
def _forward(
    gate: tl.tensor,
    gate_stride: int,
    up: tl.tensor,
    up_stride: int,
    product: tl.tensor,
    IS_GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = _offsets(WIDTH, BLOCK)
    mask = column < WIDTH
    x = tl.load(gate + row * gate_stride + column, mask, 0).to(tl.float32)
    other = tl.load(up + row * up_stride + column, mask, 0).to(tl.float32)
    activated, _ = _activated(x, IS_GELU, LIMIT, ALPHA)
    if LIMIT > 0:
        other = _clamped(other, LIMIT)
    tl.store(product + row * WIDTH + column, activated * other, mask)


@triton.jit
def _backward(
    grad: tl.tensor,
    grad_stride: int,
    gate: tl.tensor,
    gate_stride: int,
    up: tl.tensor,
    up_stride: int,
    gate_grad: tl.tensor,
    up_grad: tl.tensor,
    stride: int,
    product: tl.tensor,
    IS_GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = _offsets(WIDTH, BLOCK)
    mask = column < WIDTH
    upstream = tl.load(grad + row * grad_stride + column, mask, 0).to(tl.float32)
    x = tl.load(gate + row * gate_stride + column, mask, 0).to(tl.float32)
    other = tl.load(up + row * up_stride + column, mask, 0).to(tl.float32)
    activated, derivative = _activated(x, IS_GELU, LIMIT, ALPHA)
    through_up = upstream * activated
    if LIMIT > 0:
        derivative = tl.where(x <= LIMIT, derivative, 0.0)
        through_up = tl.where(tl.abs(other) <= LIMIT, through_up, 0.0)
        other = _clamped(other, LIMIT)
    tl.store(gate_grad + row * stride + column, upstream * other * derivative, mask)
    tl.store(up_grad + row * stride + column, through_up, mask)
    if product is not None:
        tl.store(product + row * WIDTH + column, activated * other, mask)
