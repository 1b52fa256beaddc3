"""Cross-entropy's two passes over the logits: one that reads, and one that can write in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import dense_rows, parts, power_of_two

_READ_BLOCK, _WRITE_BLOCK = 4096, 2048


def read_logits(logits: Tensor, ids: Tensor, temperature: float, soft_cap: float) -> list[Tensor]:
    logits, (rows, width) = dense_rows(logits), logits.shape
    log_totals, picked = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    _read[(rows,)](
        *(logits, logits.stride(0), width, ids.contiguous(), log_totals, picked),
        *(1 / temperature, soft_cap or None, min(power_of_two(width), _READ_BLOCK)),
        num_warps=4,
    )
    return [log_totals, picked]


def logit_gradient(
    logits: Tensor,
    ids: Tensor,
    log_totals: Tensor,
    total_grad: Tensor,
    picked_grad: Tensor,
    temperature: float,
    soft_cap: float,
    into: Tensor,
) -> None:
    logits, (rows, width) = dense_rows(logits), logits.shape
    by_row = (each.contiguous() for each in (ids, log_totals, total_grad, picked_grad))
    _gradient[(rows * parts(width, _WRITE_BLOCK),)](
        *(logits, logits.stride(0), width, *by_row, into),
        *(1 / temperature, soft_cap or None, _WRITE_BLOCK),
        num_warps=4,
    )


@triton.jit
def _shaped(logits: tl.tensor, scale: float, soft_cap: float) -> tuple[tl.tensor, tl.tensor]:
    """The logits as the softmax takes them, and the slope of that."""
    x, slope = logits.to(tl.float32), scale
    if soft_cap is not None:
        tanh = 2 * tl.sigmoid(x * (2 / soft_cap)) - 1
        x, slope = tanh * soft_cap, (1 - tanh * tanh) * scale
    return x * scale, slope


@triton.jit
def _read(
    logits: tl.tensor,
    stride: int,
    width: int,
    ids: tl.tensor,
    log_totals: tl.tensor,
    picked: tl.tensor,
    scale: float,
    soft_cap: float,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    # A finite start keeps a block of -inf from making NaN.
    peak, total = tl.full((), -3e38, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x, _slope = _shaped(tl.load(logits + column, column < width, 0), scale, soft_cap)
        x = tl.where(column < width, x, -float("inf"))
        higher = tl.maximum(peak, tl.max(x, 0))
        peak, total = higher, total * tl.exp(peak - higher) + tl.exp(x - higher)
    tl.store(log_totals + row, peak + tl.log(tl.sum(total, 0)))
    target = tl.load(ids + row)
    logit, _ = _shaped(
        tl.load(logits + target, (target >= 0) & (target < width), 0), scale, soft_cap
    )
    tl.store(picked + row, logit)


@triton.jit
def _gradient(
    logits: tl.tensor,
    stride: int,
    width: int,
    ids: tl.tensor,
    log_totals: tl.tensor,
    total_grad: tl.tensor,
    picked_grad: tl.tensor,
    into: tl.tensor,
    scale: float,
    soft_cap: float,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x, slope = _shaped(tl.load(logits + row * stride + column, column < width, 0), scale, soft_cap)
    of_total, of_picked = tl.load(total_grad + row), tl.load(picked_grad + row)
    grad = of_total * tl.exp(x - tl.load(log_totals + row))
    grad += tl.where(column == tl.load(ids + row), of_picked, 0)
    tl.store(into + row * width + column, grad * slope, column < width)
