"""The scheduler: each step decodes one token of every running sequence, then prefills in chunks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from paceline.inference.pages import Page, PageTree, PoolUpdates
from paceline.inference.states import States
from paceline.inference.window_pages import WindowPages
from paceline.spec.model.mixers import PAGE_TOKENS

PATIENCE_STEPS = 64
"""After waiting this long, a sequence is not overtaken by one with a longer cached prefix."""

_MOST_CONSIDERED, _WORTH_WAITING_TOKENS = 64, 8


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    adapter: Hashable = None
    cost: float = 1.0
    """The relative cost of a token, which an adapter raises according to its rank."""
    done: int = 0
    """The tokens whose keys and values are in the cache."""
    reused: int | None = None
    """The number of tokens that were cached when it first started."""
    arrived: int = 0
    path: list[Page] = field(default_factory=list)


class Segment(NamedTuple):
    """One sequence's new tokens in a batch, which follow those in the KV cache."""

    tokens: list[int]
    start: int
    pages: list[int]
    adapter: Hashable
    is_last: bool
    """Whether it ends its sequence, so that the next token is sampled from it."""
    window_pages: list[int]
    """In the place of `pages`, for layers that keep only their window."""
    state: int
    """The slot of its recurrent state."""
    saves: list[tuple[int, int]]
    """(position, slot) of each copy of that state to keep."""


class SchedulerOutput(NamedTuple):
    segments: list[Segment]
    """Grouped by adapter."""
    pages: PoolUpdates
    window_pages: PoolUpdates
    states: PoolUpdates


class Scheduler:
    def __init__(
        self,
        pages: PageTree,
        max_batch: int,
        batch_tokens: int,
        is_ready: Callable[[Hashable], bool] = lambda _: True,
        windows: WindowPages | None = None,
        states: States | None = None,
    ) -> None:
        """`is_ready` says whether an adapter has loaded. Any one sequence must fit the caches."""
        self.pages, self.windows, self.states, self._is_ready = pages, windows, states, is_ready
        pages.on_drop += [each.drop for each in (windows, states) if each]
        self._max_batch, self._batch_tokens = max_batch, batch_tokens
        self.running: list[Sequence] = []
        """Oldest first."""
        self.waiting: dict[Sequence, None] = {}
        self.steps = self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrived, self.waiting[sequence] = self.steps, None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self._release(sequence)

    def forget(self) -> None:
        """Empty the cache. Running sequences will compute their tokens again."""
        while self.running:
            self._preempt()
        self.pages.clear()

    def schedule(self) -> tuple[list[Sequence], SchedulerOutput]:
        """Return the next batch and its segments' sequences. Call `commit` after running it."""
        self.steps += 1
        batch, before = (
            SchedulerOutput([], *(PoolUpdates([], []) for _ in range(3))),
            self.preemptions,
        )
        self._make_room(batch)
        counts = {each: 1 for each in self.running if each.done == len(each.tokens) - 1}
        budget = self._batch_tokens - sum(each.cost for each in counts)
        for sequence in [each for each in self.running if each not in counts]:
            budget -= self._schedule_prefill(sequence, budget, counts, batch)
        if budget > 0 and self.preemptions == before:  # after one, there is no room for more
            self._admit_some(batch, budget, counts)
        places = {adapter: place for place, adapter in enumerate(each.adapter for each in counts)}
        chosen = sorted(counts, key=lambda each: places[each.adapter])
        batch.segments.extend(self._segment(each, counts[each]) for each in chosen)
        return chosen, batch

    def commit(self, sequences: list[Sequence], batch: SchedulerOutput) -> None:
        for sequence, segment in zip(sequences, batch.segments, strict=True):
            sequence.done += len(segment.tokens)
            self.pages.fill(sequence.path, segment.start, sequence.done)
            if self.windows:
                self.windows.advance(sequence, sequence.path, segment.start, sequence.done)
            if self.states:
                self.states.advance(sequence, sequence.path)

    def _segment(self, sequence: Sequence, count: int) -> Segment:
        start, stop, path = sequence.done, sequence.done + count, sequence.path
        pages, is_last = [page.number for page in path], stop == len(sequence.tokens)
        window_pages = self.windows.numbers(sequence, path) if self.windows else pages
        state = self.states.plan(sequence, path, start, stop) if self.states else (0, [])
        return Segment(
            sequence.tokens[start:stop],
            start,
            pages,
            sequence.adapter,
            is_last,
            window_pages,
            *state,
        )

    def _release(self, sequence: Sequence) -> None:
        if self.windows:
            self.windows.release(sequence, sequence.path)
        if self.states:
            self.states.release(sequence)
        self.pages.release(sequence.path)

    def _make_room(self, batch: SchedulerOutput) -> None:
        """Find pages for each running sequence's next token.

        If there are too few, the newest is preempted. Its pages stay cached until they are evicted.
        """
        place = 0
        while place < len(self.running):
            if self._grow(self.running[place], batch):
                place += 1
            else:
                self._preempt()
                self.preemptions += 1

    def _grow(self, sequence: Sequence, batch: SchedulerOutput) -> bool:
        if self.pages.needed(sequence.path, len(sequence.tokens)) > self.pages.available:
            return False
        batch.pages.fresh.extend(
            self.pages.extend(sequence.path, sequence.adapter, sequence.tokens)
        )
        return self._room(sequence, 1, batch) == 1

    def _room(self, sequence: Sequence, count: int, batch: SchedulerOutput) -> int:
        """For how many of its next `count` tokens the layers with a window have pages."""
        if self.windows is None:
            return count
        stop = sequence.done + count
        return self.windows.cover(sequence, sequence.path, stop, batch.window_pages) - sequence.done

    def _preempt(self) -> None:
        self._release(sequence := self.running.pop())
        sequence.arrived = -PATIENCE_STEPS  # it has had its turn, so nobody may pass it
        self.waiting = {sequence: None} | self.waiting

    def _schedule_prefill(
        self, sequence: Sequence, budget: float, counts: dict[Sequence, int], batch: SchedulerOutput
    ) -> float:
        """Schedule a prefill chunk of at least one token, and return its cost."""
        left = len(sequence.tokens) - sequence.done
        counts[sequence] = self._room(
            sequence, min(left, max(int(budget / sequence.cost), 1)), batch
        )
        return counts[sequence] * sequence.cost

    def _admit_some(
        self, batch: SchedulerOutput, budget: float, counts: dict[Sequence, int]
    ) -> None:
        """Start waiting sequences, for as long as the budget, the batch and the cache have room."""
        for sequence in self._candidates():
            if budget <= 0 or len(self.running) >= self._max_batch:
                return
            if (is_admitted := self._admit(sequence, batch)) is False:
                return
            if is_admitted:
                budget -= self._schedule_prefill(sequence, budget, counts, batch)

    def _candidates(self) -> list[Sequence]:
        """Overdue sequences in order of arrival, then the others by longest cached prefix."""

        def priority(sequence: Sequence) -> tuple[bool, int]:
            if self.steps - sequence.arrived > PATIENCE_STEPS:
                return False, 0
            return True, -self.pages.match(sequence.adapter, sequence.tokens).ready

        has_room = len(self.running) < self._max_batch
        return sorted(islice(self.waiting, _MOST_CONSIDERED * has_room), key=priority)

    def _admit(self, sequence: Sequence, batch: SchedulerOutput) -> bool | None:
        """False if there is no room for it, and None if others may go ahead while it waits."""
        if not self._is_ready(sequence.adapter):
            return None
        # The last token is always computed, since its logits are needed.
        path, source, cached, coming = self.pages.match(sequence.adapter, sequence.tokens[:-1])
        if coming - cached >= _WORTH_WAITING_TOKENS:
            return None
        ready, length = (
            self._reusable([*path, source] if source else path, cached),
            len(sequence.tokens),
        )
        source, windows, states = source if ready == cached else None, self.windows, self.states
        # Each running sequence keeps a page to grow into, or the next step might undo this.
        if (
            self.pages.needed(path, length) + len(self.running) > self.pages.available
            or (windows and windows.needed(ready, length) + len(self.running) > windows.available)
            or (states and not states.available)
        ):
            return False
        self.pages.hold(path)
        # The source's page may be evicted for the sequence's own, and its other caches with it.
        copied = windows.number_of(source) if windows and source else None
        batch.pages.fresh.extend(
            fresh := self.pages.extend(path, sequence.adapter, sequence.tokens)
        )
        if source is not None:
            batch.pages.copies.append((source.number, fresh[0]))
        if windows:
            windows.begin(sequence, path, ready, copied, batch.window_pages)
        if states:
            states.begin(sequence, path, ready, cached, length, batch.states)
        sequence.path, sequence.done = path, ready
        sequence.reused = ready if sequence.reused is None else sequence.reused
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _reusable(self, path: list[Page], cached: int) -> int:
        """The longest part of a cached prefix after which every kind of layer can go on."""
        return next(
            position
            for position in (cached, *range(cached - cached % PAGE_TOKENS, -1, -PAGE_TOKENS))
            if (self.states is None or self.states.has_state(path, position))
            and (self.windows is None or self.windows.has_window(path, position))
        )
