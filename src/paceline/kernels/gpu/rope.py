"""Rotary positions. A program turns all of one token's queries and keys."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import dense_rows, power_of_two

_PAIRS_AT_ONCE = 1024


def apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: int) -> list[Tensor]:
    q, k, pairs = dense_rows(q), dense_rows(k), cos.shape[1]
    turned_q, turned_k, block = q.new_empty(q.shape), k.new_empty(k.shape), power_of_two(pairs)
    _turn[(len(q),)](
        *(q, *q.stride()[:2], turned_q, k, *k.stride()[:2], turned_k),
        *(cos.contiguous(), sin.contiguous(), direction, q.shape[1], k.shape[1], pairs),
        HEIGHT=max(_PAIRS_AT_ONCE // block, 1),
        BLOCK=block,
        num_warps=4,
    )
    return [turned_q, turned_k]


@triton.jit
def _turn(
    q: tl.tensor,
    q_token_stride: int,
    q_head_stride: int,
    turned_q: tl.tensor,
    k: tl.tensor,
    k_token_stride: int,
    k_head_stride: int,
    turned_k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    DIRECTION: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    c = tl.load(cos + token * PAIRS + pair, pair < PAIRS).to(tl.float32)
    s = tl.load(sin + token * PAIRS + pair, pair < PAIRS).to(tl.float32) * DIRECTION
    q, turned_q = q + token * q_token_stride, turned_q + token * Q_HEADS * 2 * PAIRS
    k, turned_k = k + token * k_token_stride, turned_k + token * K_HEADS * 2 * PAIRS
    _turn_heads(q, q_head_stride, turned_q, c, s, pair, Q_HEADS, PAIRS, HEIGHT)
    _turn_heads(k, k_head_stride, turned_k, c, s, pair, K_HEADS, PAIRS, HEIGHT)


@triton.jit
def _turn_heads(
    x: tl.tensor,
    head_stride: int,
    turned: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    pair: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    for top in tl.static_range(0, HEADS, HEIGHT):
        head = top + tl.arange(0, HEIGHT)[:, None].to(tl.int64)
        inside = (head < HEADS) & (pair < PAIRS)
        source, target = x + head * head_stride + pair, turned + head * 2 * PAIRS + pair
        first = tl.load(source, inside).to(tl.float32)
        second = tl.load(source + PAIRS, inside).to(tl.float32)
        tl.store(target, first * cos - second * sin, inside)
        tl.store(target + PAIRS, second * cos + first * sin, inside)
