"""Causal attention over packed documents, none of which sees another."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from paceline.kernels.dispatch import opaque
from paceline.kernels.function import Function, wide
from paceline.runtime import compat, cpu

Runs = Sequence[tuple[int, int]]
"""(documents, length) for each run of equal neighbours, such as windows of text. Each is a call."""

_ROUND_LENGTH = 512


class PackedAttention:
    """The attention for one run of tokens, cut into documents of these lengths."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        bounds = _bounds(lengths)
        self._host_bounds, self._bounds = bounds, bounds.to(device, non_blocking=True)
        self._longest, self._has_flash = max(lengths), compat.has_flash_attention(device)
        # Given a plain batch, PyTorch can pick cuDNN's faster kernel. That is built anew for
        # each shape, so it pays only for the few shapes that come again and again.
        self._is_batch = min(lengths) == self._longest and self._longest % _ROUND_LENGTH == 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """For (tokens, heads, head_dim). A token sees at most `window` tokens, itself included."""
        if self._has_flash and compat.suits_flash_attention(q.dtype, q.shape[-1]):
            if self._is_batch and (window is None or window >= self._longest):
                return _batch_attention(q, k, v, self._longest)
            return compat.varlen_attention(q, k, v, self._bounds, self._longest, window)
        if q.is_cpu:
            return _CpuAttention.run(*(x.contiguous() for x in (q, k, v)), self._bounds, window)
        return self._portable(q, k, v, window)

    @compat.outside_compiler
    def _portable(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        return portable_attention(q, k, v, _runs(self._host_bounds), window)


class ForkedAttention:
    """For documents of which some continue another, whose keys and values they see too."""

    def __init__(
        self, lengths: Sequence[int], parents: Mapping[int, int], device: torch.device
    ) -> None:
        self._lengths, self._has_flash = list(lengths), compat.has_flash_attention(device)
        self._seen = [[parents[n], n] if n in parents else [n] for n in range(len(lengths))]
        self._key_lengths = [sum(lengths[n] for n in each) for each in self._seen]
        self._bounds, self._key_bounds = (
            _bounds(each).to(device, non_blocking=True) for each in (lengths, self._key_lengths)
        )
        self._masks: dict[tuple[int, int, int | None], Tensor | None] = {}  # for all layers

    @compat.outside_compiler
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        k, v = (
            torch.cat([parts[n] for each in self._seen for n in each])
            for parts in (k.split(self._lengths), v.split(self._lengths))
        )
        if self._has_flash and compat.suits_flash_attention(q.dtype, q.shape[-1]):
            longest = max(self._key_lengths)
            return compat.varlen_attention(q, k, v, self._bounds, longest, window, self._key_bounds)
        if not q.is_cpu:
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
        outputs, sizes = [], self._key_lengths
        for parts in zip(q.split(self._lengths), k.split(sizes), v.split(sizes), strict=True):
            qs, ks, vs = (x[None].transpose(1, 2) for x in parts)
            if (shape := (qs.shape[2], ks.shape[2], window)) not in self._masks:
                self._masks[shape] = _mask(qs, window, earlier=ks.shape[2] - qs.shape[2])
            mask = self._masks[shape]
            output = scaled_dot_product_attention(
                qs, ks, vs, mask, is_causal=mask is None, enable_gqa=q.is_cpu
            )
            outputs.append(output.transpose(1, 2).squeeze(0))
        return torch.cat(outputs)


def _bounds(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _batch_attention(q: Tensor, k: Tensor, v: Tensor, length: int) -> Tensor:
    q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    output = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1)


def portable_attention(q: Tensor, k: Tensor, v: Tensor, runs: Runs, window: int | None) -> Tensor:
    # With grouped queries, a GPU would fall back on the kernel that holds all the scores.
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    outputs = []
    for qs, ks, vs in _each_run(runs, q, k, v):
        mask = _mask(qs, window)
        output = scaled_dot_product_attention(qs, ks, vs, mask, is_causal=mask is None)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


class _CpuAttention(Function):
    """SDPA's own kernels. Under autograd, each run's output would be kept beside the whole."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, window: int | None
    ) -> Tensor:
        output, log_totals = _attend(q, k, v, bounds, window)
        ctx.save_for_backward(q, k, v, output, log_totals)
        ctx.bounds, ctx.window = bounds, window
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        given = [grad.contiguous(), *ctx.saved_tensors]
        return *_attend_backward(given, ctx.bounds, ctx.window), None, None


def _empty_results(q: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(q), q.new_empty(q.shape[:2], dtype=wide(q.dtype))]


@opaque(_empty_results)
def _attend(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, window: int | None) -> list[Tensor]:
    results = _empty_results(q)
    for into, log_totals, *qkv in _each_run(_runs(bounds), *results, q, k, v):
        mask = _mask(into, window)
        mixed, log_total = cpu.attention(*qkv, is_causal=mask is None, attn_mask=mask)
        into.copy_(mixed)
        log_totals.copy_(log_total)
    return results


@opaque(lambda given, *_: [torch.empty_like(x) for x in given[1:4]])
def _attend_backward(given: list[Tensor], bounds: Tensor, window: int | None) -> list[Tensor]:
    """From the output's gradient, q, k, v and the two results, to the gradients of q, k and v."""
    runs, gradients = _runs(bounds), [torch.empty_like(x) for x in given[1:4]]
    for run, into in zip(_each_run(runs, *given), _each_run(runs, *gradients), strict=True):
        mask = _mask(run[0], window)
        parts = cpu.attention_backward(*run, 0.0, mask is None, attn_mask=mask)
        for gradient, part in zip(into, parts, strict=True):
            gradient.copy_(part)
    return gradients


def _runs(bounds: Tensor) -> Runs:
    lengths = bounds.diff().tolist()
    return [(len(list(same)), length) for length, same in itertools.groupby(lengths)]


def _each_run(runs: Runs, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Views of (tokens, heads, head_dim) as (documents, heads, length, head_dim)."""
    sizes = [count * length for count, length in runs]
    for run, *parts in zip(runs, *(x.split(sizes) for x in tensors), strict=True):
        yield [part.unflatten(0, run).transpose(1, 2) for part in parts]


def _mask(q: Tensor, window: int | None, earlier: int = 0) -> Tensor | None:
    """What to add to the scores, with so many `earlier` keys; None if it is plainly causal."""
    length = q.shape[2] + earlier
    if not earlier and (window is None or length <= window):
        return None
    visible = q.new_ones(q.shape[2], length).tril_(earlier).triu_(earlier + 1 - (window or length))
    return visible.log_()
