"""The tensors of an engine's caches, which follow the specs of the model's layers."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.inference.pages import PoolUpdates
from paceline.inference.scheduler import SchedulerOutput, Segment
from paceline.inference.sizing import CacheCosts, Sizes
from paceline.kernels.cached_recurrence import CachedRecurrence, StateSpan
from paceline.kernels.paged import PagedAttention, Span, decode
from paceline.runtime.backend import indices_on
from paceline.spec.model.mixers import PAGE_TOKENS, AttentionSpec, GatedDeltaSpec, MixerSpec

_Kind = tuple[str, tuple[int, ...], torch.dtype]
"""The pool that a layer's tensor takes its slots from, and the shape and dtype of a slot."""


class CacheLayout:
    """What each layer keeps on one of `tp` ranks. Those with at most `window` keep only that."""

    def __init__(
        self, mixers: Sequence[MixerSpec], tp: int, dtype: torch.dtype, window: int
    ) -> None:
        self.mixers, self.tp = mixers, tp
        self.windows = {each.window for each in mixers if each.window and each.window <= window}
        self.kinds: list[list[_Kind]] = []
        for each in mixers:
            if isinstance(each, GatedDeltaSpec):
                inputs, state = each.state(tp)
                self.kinds.append([("states", inputs, dtype), ("states", state, torch.float32)])
            else:
                pool, shape = (
                    "window_pages" if each.window in self.windows else "pages",
                    each.cache(tp),
                )
                self.kinds.append([(pool, (PAGE_TOKENS, *shape), dtype)] if shape[0] else [])

    @property
    def costs(self) -> CacheCosts:
        sizes = Counter[str]()
        for pool, shape, dtype in (kind for kinds in self.kinds for kind in kinds):
            sizes[pool] += math.prod(shape) * dtype.itemsize
        return CacheCosts(
            sizes["pages"], sizes["window_pages"], sizes["states"], max(self.windows, default=0)
        )


class KvCache:
    def __init__(
        self, layout: CacheLayout, sizes: Sizes, device: torch.device, is_touched: bool
    ) -> None:
        """A host commits its memory lazily, unless `is_touched`."""
        self._layout, self._device, make = (
            layout,
            device,
            torch.zeros if is_touched else torch.empty,
        )
        slots = {
            "pages": 1 + sizes.pages,
            "window_pages": 1 + sizes.window_pages,
            "states": sizes.states,
        }
        counts = Counter(kind for kinds in layout.kinds for kind in kinds)
        self._tensors = {
            kind: make(count, slots[kind[0]], *kind[1], dtype=kind[2], device=device)
            for kind, count in counts.items()
        }
        """(layers, slots, ...) for each kind, so that one call updates all its layers."""
        for each in self._tensors.values():
            each[:, 0] = 0
        layers = {kind: iter(each) for kind, each in self._tensors.items()}
        self._paged: list[Tensor] = []
        self._states: list[tuple[Tensor, Tensor]] = []
        stored: dict[int | None, Tensor] = {}
        for mixer, kinds in zip(layout.mixers, layout.kinds, strict=True):
            own = [next(layers[each]) for each in kinds]
            if isinstance(mixer, GatedDeltaSpec):
                self._states.append((own[0], own[1]))
                continue
            stored |= {mixer.window: own[0]} if own else {}  # a layer that reuses them has none
            self._paged.append(stored[mixer.window])
        self._try_kernels()

    def update(self, batch: SchedulerOutput) -> None:
        """Copy partial pages and saved states, and zero new slots: no mask hides an old NaN."""
        for (pool, _, _), cache in self._tensors.items():
            updates: PoolUpdates = getattr(batch, pool)
            sides = [indices_on(each, self._device) for each in zip(*updates.copies, strict=True)]
            copied = cache.index_select(1, sides[0]) if sides else None
            if updates.fresh:
                cache.index_fill_(1, indices_on(updates.fresh, self._device), 0)
            if copied is not None:
                cache.index_copy_(1, sides[1], copied)

    def attention(self, segments: Sequence[Segment]) -> PagedAttention:
        spans = [Span(len(x.tokens), x.start, x.pages) for x in segments]
        local = [Span(len(x.tokens), x.start, x.window_pages) for x in segments]
        return PagedAttention(self._paged, spans, dict.fromkeys(self._layout.windows, local))

    def recurrence(self, segments: Sequence[Segment]) -> CachedRecurrence | None:
        spans = [
            StateSpan(len(x.tokens), x.state, [(at - x.start, slot) for at, slot in x.saves])
            for x in segments
        ]
        return CachedRecurrence(self._states, spans, self._device) if self._states else None

    def _try_kernels(self) -> None:
        """A kernel's first call is tested on a copy of its inputs, so make that with one page."""
        attending = (each for each in self._layout.mixers if not isinstance(each, GatedDeltaSpec))
        zero = torch.zeros(1, dtype=torch.int64, device=self._device)
        for mixer, cache in dict(zip(attending, self._paged, strict=True)).items():
            q = cache.new_zeros(1, mixer.heads // self._layout.tp, cache.shape[-1])
            sinks = q[0, :, 0].clone() if isinstance(mixer, AttentionSpec) and mixer.sinks else None
            decode(q, cache[:1], zero, zero, zero + 1, mixer.window or 0, sinks)
