"""Causal attention over packed documents, none of which sees another."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from paceline.kernels.function import Function
from paceline.runtime import compat, cpu

Runs = Sequence[tuple[int, int]]
"""(documents, length) for each run of equal neighbours, such as windows of text. Each is a call."""


class PackedAttention:
    """The attention for one run of tokens, cut into documents of these lengths."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths, self._device = lengths, device
        self._runs = [(len(list(same)), length) for length, same in itertools.groupby(lengths)]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """For (tokens, heads, head_dim). A token sees at most `window` tokens, itself included."""
        if q.element_size() == 2 and compat.has_flash_attention(q.device, q.shape[-1]):
            return compat.varlen_attention(q, k, v, self._bounds, max(self._lengths), window)
        if q.is_cpu:
            return _CpuAttention.run(*(x.contiguous() for x in (q, k, v)), self._runs, window)
        return portable_attention(q, k, v, self._runs, window)

    @cached_property
    def _bounds(self) -> Tensor:
        bounds = torch.tensor([0, *itertools.accumulate(self._lengths)], dtype=torch.int32)
        return bounds.to(self._device, non_blocking=True)


def portable_attention(q: Tensor, k: Tensor, v: Tensor, runs: Runs, window: int | None) -> Tensor:
    # With grouped queries, a GPU would fall back on the kernel that holds all the scores.
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    outputs = []
    for qs, ks, vs in _each_run(runs, q, k, v):
        mask = _mask(qs, window)
        output = torch.nn.functional.scaled_dot_product_attention(
            qs, ks, vs, mask, is_causal=mask is None
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


class _CpuAttention(Function):
    """SDPA's own kernels. Under autograd, each run's output would be kept beside the whole."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: Runs, window: int | None
    ) -> Tensor:
        output, log_totals = torch.empty_like(q), []
        for into, *qkv in _each_run(runs, output, q, k, v):
            mask = _mask(into, window)
            mixed, log_total = cpu.attention(*qkv, is_causal=mask is None, attn_mask=mask)
            into.copy_(mixed)
            log_totals.append(log_total)
        ctx.save_for_backward(q, k, v, output, *log_totals)
        ctx.runs, ctx.window = runs, window
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, *log_totals = ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in (q, k, v)]
        given = _each_run(ctx.runs, grad.contiguous(), q, k, v, output)
        for run, log_total, into in zip(
            given, log_totals, _each_run(ctx.runs, *gradients), strict=True
        ):
            mask = _mask(run[0], ctx.window)
            parts = cpu.attention_backward(*run, log_total, 0.0, mask is None, attn_mask=mask)
            for gradient, part in zip(into, parts, strict=True):
                gradient.copy_(part)
        return *gradients, None, None


def _each_run(runs: Runs, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Views of (tokens, heads, head_dim) as (documents, heads, length, head_dim)."""
    sizes = [count * length for count, length in runs]
    for run, *parts in zip(runs, *(x.split(sizes) for x in tensors), strict=True):
        yield [part.unflatten(0, run).transpose(1, 2) for part in parts]


def _mask(q: Tensor, window: int | None) -> Tensor | None:
    """What to add to the scores; None if causal attention is all that the window asks for."""
    length = q.shape[2]
    if window is None or length <= window:
        return None
    visible = q.new_ones(length, length).tril_().triu_(1 - window)
    return visible.log_()
