"""Paged attention: new tokens attend to a KV cache that is stored in pages.

A layer's cache is (pages, PAGE_TOKENS, 2, KV heads, head_dim), keys first. Page 0 is blank.
Latent attention's has 1 in place of the 2, as its keys serve as its values too.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.kernels import dispatch
from paceline.kernels.attention import add_sinks, masked_attention
from paceline.kernels.dispatch import kernel
from paceline.kernels.function import wide
from paceline.runtime import cpu
from paceline.runtime.backend import backend_of, indices_on
from paceline.spec.model.mixers import PAGE_TOKENS

_LEAST_SHARED_PAGES = 4
_MOST_GATHERED_PAGES, _MOST_PADDING_PAGES = 128, 12  # in one call on a CPU, which has a small cache


class Span(NamedTuple):
    """One sequence's part of a batch: `count` new tokens from position `start`, and its pages."""

    count: int  # type: ignore[assignment]
    start: int
    pages: Sequence[int]


_Placed = Sequence[tuple[int, Span]]
"""(row, span) for each sequence, where `row` is its first row in the batch."""


@kernel(shared=["cache", "pages", "sinks"], fake=lambda q, *_: [torch.empty_like(q)])
def decode(
    q: Tensor,
    cache: Tensor,
    pages: Tensor,
    firsts: Tensor,
    lengths: Tensor,
    window: int,
    sinks: Tensor | None,
) -> list[Tensor]:
    """One query (heads, head_dim) for each sequence, whose pages begin at `firsts` in `pages`.

    It sees its sequence's `lengths` tokens, or the last `window` of them if that is not 0.
    """
    if not len(q):
        return [torch.empty_like(q)]
    results = []
    queries = q.to(wide(q.dtype))
    for query, first, length in zip(queries, firsts.tolist(), lengths.tolist(), strict=True):
        own = pages[first : first + -(-length // PAGE_TOKENS)]
        held = cache[own].flatten(0, 1)[:length][-window:].to(query.dtype)
        held = held.repeat_interleave(len(query) // held.shape[2], 2)
        scores = torch.einsum("hd,thd->ht", query, held[:, 0]) / query.shape[1] ** 0.5
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
        results.append(torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(held)], held[:, -1]))
    return [torch.stack(results).to(q.dtype)]


class PagedAttention:
    """Attention for one engine step. Each layer calls it in turn, and it fills the KV cache."""

    def __init__(
        self,
        caches: Iterable[Tensor],
        spans: Sequence[Span],
        by_window: Mapping[int | None, Sequence[Span]] = {},
    ) -> None:
        """Rows of the batch after the spans are padding.

        `caches` has each layer's. Layers with a window that is in `by_window` have other pages.
        """
        self._caches, self._spans, self._by_window = iter(caches), spans, by_window
        self._plans: dict[int | None, _Plan] = {}

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if window not in self._plans:
            self._plans[window] = _Plan(self._by_window.get(window, self._spans), window, q)
        plan, cache = self._plans[window], next(self._caches)
        decodes, new = plan.decodes, torch.stack((k, v)[: cache.shape[2]], 1)
        cache.view(-1, *new.shape[1:]).index_copy_(0, plan.slots, new[: len(plan.slots)])
        if decodes and decodes.rows is None:
            return decodes.attend(q, cache, sinks)
        out = torch.zeros_like(q)
        if decodes and decodes.rows is not None:
            own = decodes.attend(q.index_select(0, decodes.rows), cache, sinks)
            out.index_copy_(0, decodes.rows, own)
        for prefill in plan.prefills:
            out[prefill.rows] = prefill.attend(q[prefill.rows], new[prefill.rows], cache, sinks)
        return out


class _Plan:
    """A step's indices, which all layers that have one window share."""

    def __init__(self, spans: Sequence[Span], window: int | None, q: Tensor) -> None:
        slots = [
            span.pages[place // PAGE_TOKENS] * PAGE_TOKENS + place % PAGE_TOKENS
            for span in spans
            for place in range(span.start, span.start + span.count)
        ]
        self.slots = indices_on(slots, q.device)
        placed = [*zip(accumulate((span.count for span in spans), initial=0), spans, strict=False)]
        decodes = [(top, span) for top, span in placed if span.count == 1]
        backend = _GpuDecode if dispatch.wants_triton(q) else _CpuDecode
        self.decodes = backend(decodes, window, q) if decodes else None
        self.prefills = [_Prefill(top, span, window, q) for top, span in placed if span.count > 1]


class _Prefill:
    """A prefill chunk. With many queries for each key, gathering its pages costs little."""

    def __init__(self, top: int, span: Span, window: int | None, q: Tensor) -> None:
        device = q.device
        stop, skipped = span.start + span.count, _skipped(span.start + 1, window)
        self.rows, self._length = slice(top, top + span.count), stop - skipped * PAGE_TOKENS
        pages = span.pages[skipped : -(-stop // PAGE_TOKENS)]
        self._pages = indices_on(pages, device) if span.start else None
        self._mask = None
        if span.start or (window or stop) < stop:
            seen = torch.arange(stop - self._length, stop, device=device)
            ago = torch.arange(span.start, stop, device=device)[:, None] - seen
            is_hidden = (ago < 0) | (ago >= (window or stop))
            self._mask = q.new_zeros(ago.shape).masked_fill_(is_hidden, -torch.inf)

    def attend(self, q: Tensor, new: Tensor, cache: Tensor, sinks: Tensor | None) -> Tensor:
        if self._pages is not None:
            new = cache.index_select(0, self._pages).flatten(0, 1)[: self._length]
        queries, mask = q.transpose(0, 1)[None], self._mask
        if new.shape[2] == 1:  # every head reads one copy
            new = new.expand(-1, -1, q.shape[1], -1)
        elif backend_of(q.device).kind != "cpu":  # or it might hold all the scores
            new = new.repeat_interleave(q.shape[1] // new.shape[2], 2)
        both = new.permute(1, 2, 0, 3)[:, None]
        return masked_attention(queries, both[0], both[-1], mask, sinks)[0].transpose(0, 1)


class _GpuDecode:
    """Decoding on a GPU, where the kernel reads the pages in place through block tables."""

    def __init__(self, decodes: _Placed, window: int | None, q: Tensor) -> None:
        rows, device = [top for top, _ in decodes], q.device
        self.rows = None if len(decodes) == len(q) else indices_on(rows, device)
        pages = [span.pages for _, span in decodes]
        firsts = list(accumulate(map(len, pages[:-1]), initial=0))
        columns = (list(chain(*pages)), firsts, [span.start + 1 for _, span in decodes])
        self._tables, self._window = [indices_on(each, device) for each in columns], window or 0

    def attend(self, q: Tensor, cache: Tensor, sinks: Tensor | None) -> Tensor:
        pages, firsts, lengths = self._tables
        return decode(q, cache, pages, firsts, lengths, self._window, sinks)[0]


class _CpuDecode:
    """Decoding on a CPU, which is bound by reading the KV cache.

    Sequences of like length are gathered together. Pages that several share are read once, for all
    their queries, and the two softmaxes are then merged by their logsumexps.
    """

    def __init__(self, decodes: _Placed, window: int | None, q: Tensor) -> None:
        spans, count, device = dict(decodes), len(q), q.device
        skipped = {top: _skipped(span.start + 1, window) for top, span in decodes}
        prefixes = [] if window else _shared_prefixes(spans)
        skipped |= {top: len(pages) for pages, tops in prefixes for top in tops}
        own = {
            top: span.pages[skipped[top] : span.start // PAGE_TOKENS + 1] for top, span in decodes
        }
        order = sorted(spans, key=lambda top: -len(own[top]))
        self.rows = None if order == list(range(count)) else indices_on(order, device)
        places = {top: place for place, top in enumerate(order)}
        self._prefixes = [
            (indices_on(pages, device), indices_on([places[x] for x in tops], device))
            for pages, tops in prefixes
        ]
        self._sizes, self._groups = _group_sizes([len(own[top]) for top in order]), []
        for stop, size in zip(accumulate(self._sizes), self._sizes, strict=True):
            tops, width = order[stop - size : stop], len(own[order[stop - size]])
            table = [page for top in tops for page in (*own[top], *[0] * (width - len(own[top])))]
            lengths = np.array([spans[top].start + 1 - skipped[top] * PAGE_TOKENS for top in tops])
            ago = lengths[:, None] - 1 - np.arange(width * PAGE_TOKENS)
            mask = np.where((ago >= 0) & (ago < (window or np.inf)), 0, -np.inf)
            bias = torch.from_numpy(mask).to(q.dtype)[:, None, None]
            self._groups.append((indices_on(table, device), bias))

    def attend(self, q: Tensor, cache: Tensor, sinks: Tensor | None) -> Tensor:
        # The queries of one KV head stand in the place of several tokens, so that it is read once.
        heads, width = cache.shape[3:]
        queries = q.view(len(q), heads, -1, width)
        groups = zip(queries.split_with_sizes(self._sizes), self._groups, strict=True)
        parts = [_attend_to(some, cache, pages, mask) for some, (pages, mask) in groups]
        out = parts[0][0] if len(parts) == 1 else torch.cat([each for each, _ in parts])
        needs_totals = self._prefixes or sinks is not None
        logsumexps = torch.cat([each for _, each in parts]) if needs_totals else out
        for pages, rows in self._prefixes:
            together = queries.index_select(0, rows).transpose(0, 1).reshape(1, heads, -1, width)
            theirs, logsumexp = (
                each[0].unflatten(1, (len(rows), -1)).transpose(0, 1)
                for each in _attend_to(together, cache, pages, None)
            )
            share = (logsumexp - logsumexps[rows]).sigmoid_().unsqueeze(3)
            out[rows] = out[rows].lerp_(theirs, share.to(out.dtype))
            logsumexps[rows] = logsumexp.logaddexp(logsumexps[rows])
        out = out.reshape(q.shape)
        if sinks is not None:
            add_sinks(out, logsumexps.flatten(1), sinks)
        return out


def _attend_to(
    queries: Tensor, cache: Tensor, pages: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    held = cache.index_select(0, pages).view(len(queries), -1, *cache.shape[2:])
    both = held.permute(2, 0, 3, 1, 4)
    out, logsumexps = cpu.attention(queries, both[0], both[-1], attn_mask=mask)
    return out, logsumexps


def _shared_prefixes(spans: dict[int, Span]) -> list[tuple[Sequence[int], list[int]]]:
    """Long runs of pages that several sequences begin with, and those sequences."""
    alike = defaultdict(list)
    for top, span in spans.items():
        if span.start // PAGE_TOKENS >= _LEAST_SHARED_PAGES:
            alike[span.pages[_LEAST_SHARED_PAGES - 1]].append(top)
    prefixes: list[tuple[Sequence[int], list[int]]] = []
    for tops in (each for each in alike.values() if len(each) > 1):
        columns = zip(*(spans[top].pages for top in tops), strict=False)
        shared = takewhile(lambda pages: min(pages) == max(pages), columns)
        prefixes.append(([pages[0] for pages in shared], tops))
    return prefixes


def _group_sizes(longest_first: Sequence[int]) -> list[int]:
    """Group sequences, given their page counts, so that each group needs little padding."""
    sizes: list[int] = []
    width = padding = 0
    for length in longest_first:
        padding += width - length
        has_room = sizes and (sizes[-1] + 1) * width <= _MOST_GATHERED_PAGES
        if has_room and padding <= _MOST_PADDING_PAGES:
            sizes[-1] += 1
        else:
            sizes.append(1)
            width, padding = length, 0
    return sizes


def _skipped(length: int, window: int | None) -> int:
    """The number of pages wholly before the sliding window, at this sequence length."""
    return max(length - window, 0) // PAGE_TOKENS if window else 0
