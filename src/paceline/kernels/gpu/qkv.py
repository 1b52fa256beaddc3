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
) -> list[Tensor]:
    tokens, heads, width = qk.shape
    q, k = (qk.new_empty(tokens, each, width) for each in (heads - kv_heads, kv_heads))
    copy = None if v is None else torch.empty_like(k)
    _forward[(tokens,)](
        *(*_strided(qk), *_strided(v), q_weight, k_weight, cos.contiguous(), sin.contiguous()),
        *(q, k, copy, eps),
        **_constants(q, k),
    )
    return [q, k] if copy is None else [q, k, copy]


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
        *(q_weight, k_weight, cos.contiguous(), sin.contiguous(), merged, sums, tokens, eps),
        **_constants(q_grad, k_grad),
    )
    return [merged] if sums is None else [merged, sums.sum(0)]


def _strided(x: Tensor | None) -> tuple[Tensor | None, int, int]:
    """The tensor, and its strides from token to token and from head to head."""
    return (None, 0, 0) if x is None else (x := dense_rows(x), x.stride(0), x.stride(1))


def _constants(q: Tensor, k: Tensor) -> dict[str, int]:
    pairs = q.shape[2] // 2
    block = power_of_two(pairs)
    height = max(_PAIRS_AT_ONCE // block, 1)
    sizes = {"Q_HEADS": q.shape[1], "K_HEADS": k.shape[1], "PAIRS": pairs}
    return sizes | {"HEIGHT": height, "BLOCK": block, "num_warps": 4}


@triton.jit
def _halves(places: tl.tensor, inside: tl.tensor, PAIRS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Channel i of a head is paired with channel i + PAIRS."""
    first, second = tl.load(places, inside, 0), tl.load(places + PAIRS, inside, 0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _gains(
    weight: tl.tensor, like: tl.tensor, pair: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A norm's weight, rounded to the type of its input."""
    first, second = _halves(weight + pair, pair < PAIRS, PAIRS)
    dtype: tl.constexpr = like.dtype.element_ty
    return first.to(dtype).to(tl.float32), second.to(dtype).to(tl.float32)


@triton.jit
def _inverse_rms(first: tl.tensor, second: tl.tensor, eps: float, PAIRS: tl.constexpr) -> tl.tensor:
    squares = tl.sum(first * first + second * second, 1)[:, None]
    return tl.rsqrt(squares / (2 * PAIRS) + tl.cast(eps, tl.float32))


@triton.jit
def _forward(
    qk: tl.tensor,
    token_stride: int,
    head_stride: int,
    v: tl.tensor,
    v_token_stride: int,
    v_head_stride: int,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    copy: tl.tensor,
    eps: float,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    c = tl.load(cos + token * PAIRS + pair, pair < PAIRS, 0).to(tl.float32)
    s = tl.load(sin + token * PAIRS + pair, pair < PAIRS, 0).to(tl.float32)
    qk += token * token_stride
    q, k_at = q + token * Q_HEADS * 2 * PAIRS, token * K_HEADS * 2 * PAIRS
    _forward_heads(qk, head_stride, q_weight, q, c, s, pair, eps, Q_HEADS, PAIRS, HEIGHT)
    qk += Q_HEADS * head_stride
    _forward_heads(qk, head_stride, k_weight, k + k_at, c, s, pair, eps, K_HEADS, PAIRS, HEIGHT)
    if v is not None:
        v += token * v_token_stride
        _copy_heads(v, v_head_stride, copy + k_at, pair, K_HEADS, PAIRS, HEIGHT)


@triton.jit
def _forward_heads(
    x: tl.tensor,
    head_stride: int,
    weight: tl.tensor,
    y: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    pair: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    for top in range(0, HEADS, HEIGHT):
        head = top + tl.arange(0, HEIGHT)[:, None]
        inside, place = (head < HEADS) & (pair < PAIRS), head * 2 * PAIRS + pair
        first, second = _halves(x + head.to(tl.int64) * head_stride + pair, inside, PAIRS)
        if weight is not None:
            gain1, gain2 = _gains(weight, x, pair, PAIRS)
            inverse = _inverse_rms(first, second, eps, PAIRS)
            first, second = first * inverse * gain1, second * inverse * gain2
        tl.store(y + place, first * cos - second * sin, inside)
        tl.store(y + place + PAIRS, second * cos + first * sin, inside)


@triton.jit
def _copy_heads(
    x: tl.tensor,
    head_stride: int,
    y: tl.tensor,
    pair: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    for top in range(0, HEADS, HEIGHT):
        head = top + tl.arange(0, HEIGHT)[:, None]
        inside, target = (head < HEADS) & (pair < PAIRS), y + head * 2 * PAIRS + pair
        first, second = _halves(x + head.to(tl.int64) * head_stride + pair, inside, PAIRS)
        tl.store(target, first, inside)
        tl.store(target + PAIRS, second, inside)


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
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    zeros = tl.zeros((HEIGHT, BLOCK), tl.float32)
    q_sum1, q_sum2, k_sum1, k_sum2 = zeros, zeros, zeros, zeros
    while token < tokens:
        c = tl.load(cos + token * PAIRS + pair, pair < PAIRS, 0).to(tl.float32)
        s = tl.load(sin + token * PAIRS + pair, pair < PAIRS, 0).to(tl.float32)
        target, start = merged + token * (Q_HEADS + 2 * K_HEADS) * 2 * PAIRS, token * token_stride
        q_sum1, q_sum2 = _backward_heads(
            q_grad + token * q_token_stride, q_head_stride, qk, start, head_stride, q_weight,
            target, c, s, pair, eps, q_sum1, q_sum2, Q_HEADS, PAIRS, HEIGHT,
        )  # fmt: skip
        target, start = target + Q_HEADS * 2 * PAIRS, start + Q_HEADS * head_stride
        k_sum1, k_sum2 = _backward_heads(
            k_grad + token * k_token_stride, k_head_stride, qk, start, head_stride, k_weight,
            target, c, s, pair, eps, k_sum1, k_sum2, K_HEADS, PAIRS, HEIGHT,
        )  # fmt: skip
        source, target = v_grad + token * v_token_stride, target + K_HEADS * 2 * PAIRS
        _copy_heads(source, v_head_stride, target, pair, K_HEADS, PAIRS, HEIGHT)
        token += tl.num_programs(0)
    if sums is not None:
        places = sums + tl.program_id(0) * 4 * PAIRS + pair
        tl.store(places, tl.sum(q_sum1, 0)[None, :], pair < PAIRS)
        tl.store(places + PAIRS, tl.sum(q_sum2, 0)[None, :], pair < PAIRS)
        tl.store(places + 2 * PAIRS, tl.sum(k_sum1, 0)[None, :], pair < PAIRS)
        tl.store(places + 3 * PAIRS, tl.sum(k_sum2, 0)[None, :], pair < PAIRS)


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
    pair: tl.tensor,
    eps: float,
    sum1: tl.tensor,
    sum2: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Gives the two sums, with these heads' part of the gradient of the weight's halves added."""
    for top in range(0, HEADS, HEIGHT):
        head = top + tl.arange(0, HEIGHT)[:, None]
        inside, place = (head < HEADS) & (pair < PAIRS), head * 2 * PAIRS + pair
        given1, given2 = _halves(grad + head.to(tl.int64) * grad_stride + pair, inside, PAIRS)
        first, second = given1 * cos + given2 * sin, given2 * cos - given1 * sin
        if weight is not None:
            x1, x2 = _halves(x + start + head.to(tl.int64) * head_stride + pair, inside, PAIRS)
            inverse = tl.where(head < HEADS, _inverse_rms(x1, x2, eps, PAIRS), 0)
            x1, x2 = x1 * inverse, x2 * inverse
            sum1, sum2 = sum1 + first * x1, sum2 + second * x2
            gain1, gain2 = _gains(weight, x, pair, PAIRS)
            first, second = first * gain1, second * gain2
            along = tl.sum(first * x1 + second * x2, 1)[:, None] / (2 * PAIRS)
            first, second = (first - x1 * along) * inverse, (second - x2 * along) * inverse
        tl.store(merged + place, first, inside)
        tl.store(merged + place + PAIRS, second, inside)
    return sum1, sum2
