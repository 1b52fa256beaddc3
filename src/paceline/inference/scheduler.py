"""The scheduler: each step decodes one token of every running sequence, then prefills in chunks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from paceline.inference.pages import Page, PageTree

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


class SchedulerOutput(NamedTuple):
    segments: list[Segment]
    """Grouped by adapter."""
    fresh: list[int]
    """Pages to zero first."""
    copies: list[tuple[int, int]]
    """Then (source, target) pages to copy, from what the source held before the zeroing."""


class Scheduler:
    def __init__(
        self,
        pages: PageTree,
        max_batch: int,
        batch_tokens: int,
        is_ready: Callable[[Hashable], bool] = lambda _: True,
    ) -> None:
        """`is_ready` says whether an adapter has loaded. Any one sequence must fit the pages."""
        self.pages, self._is_ready = pages, is_ready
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
            self.pages.release(sequence.path)

    def forget(self) -> None:
        """Empty the cache. Running sequences will compute their tokens again."""
        while self.running:
            self._preempt()
        self.pages.clear()

    def schedule(self) -> tuple[list[Sequence], SchedulerOutput]:
        """Return the next batch and its segments' sequences. Call `commit` after running it."""
        self.steps += 1
        batch, before = SchedulerOutput([], [], []), self.preemptions
        self._make_room(batch)
        counts = {each: 1 for each in self.running if each.done == len(each.tokens) - 1}
        budget = self._batch_tokens - sum(each.cost for each in counts)
        for sequence in [each for each in self.running if each not in counts]:
            budget -= self._schedule_prefill(sequence, budget, counts)
        if budget > 0 and self.preemptions == before:  # after one, there is no room for more
            self._admit_some(batch, budget, counts)
        places = {adapter: place for place, adapter in enumerate(each.adapter for each in counts)}
        chosen = sorted(counts, key=lambda each: places[each.adapter])
        for each in chosen:
            stop, pages = each.done + counts[each], [page.number for page in each.path]
            tokens, is_last = each.tokens[each.done : stop], stop == len(each.tokens)
            batch.segments.append(Segment(tokens, each.done, pages, each.adapter, is_last))
        return chosen, batch

    def commit(self, sequences: list[Sequence], batch: SchedulerOutput) -> None:
        for sequence, segment in zip(sequences, batch.segments, strict=True):
            sequence.done += len(segment.tokens)
            self.pages.fill(sequence.path, segment.start, sequence.done)

    def _make_room(self, batch: SchedulerOutput) -> None:
        """Find pages for each running sequence's next token.

        If there are too few, the newest is preempted. Its pages stay cached until they are evicted.
        """
        place = 0
        while place < len(self.running):
            sequence = self.running[place]
            if self.pages.needed(sequence.path, len(sequence.tokens)) > self.pages.available:
                self._preempt()
                self.preemptions += 1
            else:
                fresh = self.pages.extend(sequence.path, sequence.adapter, sequence.tokens)
                batch.fresh.extend(fresh)
                place += 1

    def _preempt(self) -> None:
        sequence = self.running.pop()
        self.pages.release(sequence.path)
        sequence.arrived = -PATIENCE_STEPS  # it has had its turn, so nobody may pass it
        self.waiting = {sequence: None} | self.waiting

    def _schedule_prefill(
        self, sequence: Sequence, budget: float, counts: dict[Sequence, int]
    ) -> float:
        """Schedule a prefill chunk of at least one token, and return its cost."""
        left = len(sequence.tokens) - sequence.done
        counts[sequence] = min(left, max(int(budget / sequence.cost), 1))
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
                budget -= self._schedule_prefill(sequence, budget, counts)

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
        path, source, ready, coming = self.pages.match(sequence.adapter, sequence.tokens[:-1])
        if coming - ready >= _WORTH_WAITING_TOKENS:
            return None
        # Each running sequence keeps a page to grow into, or the next step might undo this.
        if self.pages.needed(path, len(sequence.tokens)) + len(self.running) > self.pages.available:
            return False
        self.pages.hold(path)
        fresh = self.pages.extend(path, sequence.adapter, sequence.tokens)
        batch.fresh.extend(fresh)
        if source is not None:
            batch.copies.append((source.number, fresh[0]))
        sequence.path, sequence.done = path, ready
        sequence.reused = ready if sequence.reused is None else sequence.reused
        del self.waiting[sequence]
        self.running.append(sequence)
        return True
