"""The norms of Q and K with RoPE. A program takes all heads of a token, a few at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import dense_rows, power_of_two
from paceline.runtime.backend import backend_of

_PAIRS_AT_ONCE = 512
_PROGRAMS_EACH = 8  # in the backward pass, for each of the GPU's processors


def qkv_forward(
    qk: Tensor,
    v: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
    eps: float,
    offset: float,
) -> list[Tensor]:
    q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
    return norm_and_rotate(q, k, v, q_weight, k_weight, cos, sin, eps, offset, 1)


def norm_and_rotate(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
    direction: int,
) -> list[Tensor]:
    """New Q and K, each (tokens, heads, head_dim), and a contiguous copy of any V."""
    results = [None if x is None else x.new_empty(x.shape) for x in (q, k, v)]
    _forward[(len(q),)](
        *(each for x in (q, k, v) for each in _strided(x)),
        *(q_weight, k_weight, cos.contiguous(), sin.contiguous(), *results, eps, offset, direction),
        **_constants(q, k, cos),
    )
    return [each for each in results if each is not None]


def qkv_backward(
    q_grad: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    qk: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
    trains: bool,
) -> list[Tensor]:
    tokens, heads, width = q_grad.shape
    merged = q_grad.new_empty(tokens, heads + 2 * k_grad.shape[1], width)
    # Each program sums the weights' gradients over its own tokens, so that every run rounds alike.
    most = _PROGRAMS_EACH * backend_of(merged.device).processors
    programs = min(tokens, most) if trains else tokens
    sums = merged.new_empty(programs, 2, width, dtype=torch.float32) if trains else None
    _backward[(programs,)](
        *(each for x in (q_grad, k_grad, v_grad, qk) for each in _strided(x)),
        *(q_weight, k_weight, cos.contiguous(), sin.contiguous()),
        *(merged, sums, tokens, eps, offset),
        **_constants(q_grad, k_grad, cos),
    )
    return [merged] if sums is None else [merged, sums.sum(0)]


def _strided(x: Tensor | None) -> tuple[Tensor | None, int, int]:
    """The tensor, and its strides from token to token and from head to head."""
    return (None, 0, 0) if x is None else (x := dense_rows(x), x.stride(0), x.stride(1))


def _constants(q: Tensor, k: Tensor, cos: Tensor) -> dict[str, int]:
    pairs = q.shape[2] // 2
    block = power_of_two(pairs)
    height = max(_PAIRS_AT_ONCE // block, 1)
    sizes = {"Q_HEADS": q.shape[1], "K_HEADS": k.shape[1], "PAIRS": pairs, "ROTARY": cos.shape[1]}
    return sizes | {"HEIGHT": height, "BLOCK": block, "num_warps": 4}


@triton.jit
def _pairs(PAIRS: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The two channels of each of a head's pairs, and whether the pair exists, each (1, BLOCK).

    The channels that RoPE leaves alone are paired too, and are rotated by no angle.
    """
    pair = tl.arange(0, BLOCK)[None, :]
    if ROTARY == PAIRS:  # the compiler then sees that the channels are contiguous
        first, second = pair, pair + PAIRS
    else:
        first = tl.where(pair < ROTARY, pair, pair + ROTARY)
        second = pair + tl.where(pair < ROTARY, ROTARY, PAIRS)
    return first, second, pair < PAIRS


@triton.jit
def _angles(
    cos: tl.tensor, sin: tl.tensor, token: tl.tensor, ROTARY: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    pair = tl.arange(0, BLOCK)[None, :]
    c = tl.load(cos + token * ROTARY + pair, pair < ROTARY, 1)
    return c.to(tl.float32), tl.load(sin + token * ROTARY + pair, pair < ROTARY, 0).to(tl.float32)


@triton.jit
def _load(rows: tl.tensor, pairs: tl.tuple, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    first, second = tl.load(rows + pairs[0], mask, 0), tl.load(rows + pairs[1], mask, 0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store(
    rows: tl.tensor, pairs: tl.tuple, first: tl.tensor, second: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(rows + pairs[0], first, mask)
    tl.store(rows + pairs[1], second, mask)


@triton.jit
def _gains(
    weight: tl.tensor, like: tl.tensor, pairs: tl.tuple, OFFSET: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A norm's weight, rounded to the type of its input, plus the offset."""
    first, second = _load(weight, pairs, pairs[2])
    dtype: tl.constexpr = like.dtype.element_ty
    return first.to(dtype).to(tl.float32) + OFFSET, second.to(dtype).to(tl.float32) + OFFSET


@triton.jit
def _inverse_rms(first: tl.tensor, second: tl.tensor, eps: float, PAIRS: tl.constexpr) -> tl.tensor:
    squares = tl.sum(first * first + second * second, 1)[:, None]
    return tl.rsqrt(squares / (2 * PAIRS) + tl.cast(eps, tl.float32))


@triton.jit
def _forward(
    q: tl.tensor,
    q_token_stride: int,
    q_head_stride: int,
    k: tl.tensor,
    k_token_stride: int,
    k_head_stride: int,
    v: tl.tensor,
    v_token_stride: int,
    v_head_stride: int,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    new_q: tl.tensor,
    new_k: tl.tensor,
    new_v: tl.tensor,
    eps: float,
    OFFSET: tl.constexpr,
    DIRECTION: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROTARY: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, pairs = tl.program_id(0).to(tl.int64), _pairs(PAIRS, ROTARY, BLOCK)
    c, s = _angles(cos, sin, token, ROTARY, BLOCK)
    s, k_at = s * DIRECTION, token * K_HEADS * 2 * PAIRS
    q, new_q = q + token * q_token_stride, new_q + token * Q_HEADS * 2 * PAIRS
    k, new_k = k + token * k_token_stride, new_k + k_at
    _forward_heads(
        q, q_head_stride, q_weight, new_q, c, s, pairs, eps, OFFSET, Q_HEADS, PAIRS, HEIGHT
    )
    _forward_heads(
        k, k_head_stride, k_weight, new_k, c, s, pairs, eps, OFFSET, K_HEADS, PAIRS, HEIGHT
    )
    if v is not None:
        v += token * v_token_stride
        _copy_heads(v, v_head_stride, new_v + k_at, pairs, K_HEADS, PAIRS, HEIGHT)


@triton.jit
def _forward_heads(
    x: tl.tensor,
    head_stride: int,
    weight: tl.tensor,
    y: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    pairs: tl.tuple,
    eps: float,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    for top in range(0, HEADS, HEIGHT):
        head = top + tl.arange(0, HEIGHT)[:, None]
        mask = (head < HEADS) & pairs[2]
        first, second = _load(x + head.to(tl.int64) * head_stride, pairs, mask)
        if weight is not None:
            gain1, gain2 = _gains(weight, x, pairs, OFFSET)
            inverse = _inverse_rms(first, second, eps, PAIRS)
            first, second = first * inverse * gain1, second * inverse * gain2
        first, second = first * cos - second * sin, second * cos + first * sin
        _store(y + head * 2 * PAIRS, pairs, first, second, mask)


@triton.jit
def _copy_heads(
    x: tl.tensor,
    head_stride: int,
    y: tl.tensor,
    pairs: tl.tuple,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    for top in range(0, HEADS, HEIGHT):
        head = top + tl.arange(0, HEIGHT)[:, None]
        mask = (head < HEADS) & pairs[2]
        first, second = _load(x + head.to(tl.int64) * head_stride, pairs, mask)
        _store(y + head * 2 * PAIRS, pairs, first, second, mask)


@triton.jit
def _backward(
    q_grad: tl.tensor,
    q_token_stride: int,
    q_head_stride: int,
    k_grad: tl.tensor,
    k_token_stride: int,
    k_head_stride: int,
    v_grad: tl.tensor,
    v_token_stride: int,
    v_head_stride: int,
    qk: tl.tensor,
    token_stride: int,
    head_stride: int,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    merged: tl.tensor,
    sums: tl.tensor,
    tokens: int,
    eps: float,
    OFFSET: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROTARY: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, pairs = tl.program_id(0).to(tl.int64), _pairs(PAIRS, ROTARY, BLOCK)
    zeros = tl.zeros((HEIGHT, BLOCK), tl.float32)
    q_sum1, q_sum2, k_sum1, k_sum2 = zeros, zeros, zeros, zeros
    while token < tokens:
        c, s = _angles(cos, sin, token, ROTARY, BLOCK)
        target, start = merged + token * (Q_HEADS + 2 * K_HEADS) * 2 * PAIRS, token * token_stride
        q_sum1, q_sum2 = _backward_heads(
            q_grad + token * q_token_stride, q_head_stride, qk, start, head_stride, q_weight,
            target, c, s, pairs, eps, q_sum1, q_sum2, OFFSET, Q_HEADS, PAIRS, HEIGHT,
        )  # fmt: skip
        target, start = target + Q_HEADS * 2 * PAIRS, start + Q_HEADS * head_stride
        k_sum1, k_sum2 = _backward_heads(
            k_grad + token * k_token_stride, k_head_stride, qk, start, head_stride, k_weight,
            target, c, s, pairs, eps, k_sum1, k_sum2, OFFSET, K_HEADS, PAIRS, HEIGHT,
        )  # fmt: skip
        source, target = v_grad + token * v_token_stride, target + K_HEADS * 2 * PAIRS
        _copy_heads(source, v_head_stride, target, pairs, K_HEADS, PAIRS, HEIGHT)
        token += tl.num_programs(0)
    if sums is not None:
        row = sums + tl.program_id(0) * 4 * PAIRS
        _store(row, pairs, tl.sum(q_sum1, 0)[None, :], tl.sum(q_sum2, 0)[None, :], pairs[2])
        row += 2 * PAIRS
        _store(row, pairs, tl.sum(k_sum1, 0)[None, :], tl.sum(k_sum2, 0)[None, :], pairs[2])


@triton.jit
def _backward_heads(
    grad: tl.tensor,
    grad_stride: int,
    x: tl.tensor,
    start: tl.tensor,
    head_stride: int,
    weight: tl.tensor,
    merged: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    pairs: tl.tuple,
    eps: float,
    sum1: tl.tensor,
    sum2: tl.tensor,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the two running sums of the norm weight's gradient, with these heads added."""
    for top in range(0, HEADS, HEIGHT):
        head = top + tl.arange(0, HEIGHT)[:, None]
        mask = (head < HEADS) & pairs[2]
        grad1, grad2 = _load(grad + head.to(tl.int64) * grad_stride, pairs, mask)
        first, second = grad1 * cos + grad2 * sin, grad2 * cos - grad1 * sin
        if weight is not None:
            x1, x2 = _load(x + start + head.to(tl.int64) * head_stride, pairs, mask)
            inverse = tl.where(head < HEADS, _inverse_rms(x1, x2, eps, PAIRS), 0)
            x1, x2 = x1 * inverse, x2 * inverse
            sum1, sum2 = sum1 + first * x1, sum2 + second * x2
            gain1, gain2 = _gains(weight, x, pairs, OFFSET)
            first, second = first * gain1, second * gain2
            along = tl.sum(first * x1 + second * x2, 1)[:, None] / (2 * PAIRS)
            first, second = (first - x1 * along) * inverse, (second - x2 * along) * inverse
        _store(merged + head * 2 * PAIRS, pairs, first, second, mask)
    return sum1, sum2
