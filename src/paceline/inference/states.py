"""The states of recurrent layers: one for each running sequence, and some saved at page boundaries.

A prefix can be reused only up to a saved state. One state is as large as the keys and values of a
thousand tokens, so only a few are saved for each sequence, where another is likely to part from it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from paceline.inference.pages import Page, PoolUpdates
from paceline.spec.model.mixers import PAGE_TOKENS

_PAGES_BEFORE_THE_END = (1, 2, 4, 8)  # prompts often differ only in their last words
_GUESSES_SHARE = 0.25


@dataclass
class _Running:
    slot: int
    wanted: set[int]
    """The places in its path after which its state is kept: its prompt's end, and where it left
    the cached pages."""
    guesses: set[int]
    """The places after which its state is saved as a guess, which is evicted sooner."""
    saving: dict[int, int] = field(default_factory=dict)
    """The slots that the batch under way saves to, by place."""
    latest: Page | None = None
    """The page of the state that it saved on its way, which its next one replaces."""


class States:
    def __init__(self, count: int, saves: bool) -> None:
        self.count, self._saves, self._free = count, saves, list(range(count - 1, -1, -1))
        self._kept: dict[Page, int] = {}
        """Least recently used first, as are the guesses."""
        self._guesses: dict[Page, int] = {}
        self._running: dict[Hashable, _Running] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._kept) + len(self._guesses)

    def has_state(self, path: Sequence[Page], position: int) -> bool:
        """Whether the state after `position` tokens is saved."""
        if position % PAGE_TOKENS or not position:
            return not position
        return (page := path[position // PAGE_TOKENS - 1]) in self._kept or page in self._guesses

    def begin(
        self,
        owner: Hashable,
        path: Sequence[Page],
        position: int,
        cached: int,
        length: int,
        updates: PoolUpdates,
    ) -> None:
        """Give a slot to a sequence of `length` tokens, whose first `cached` are in the tree."""
        source = None
        if position:
            page = path[position // PAGE_TOKENS - 1]
            source = self._kept[page] = (self._kept if page in self._kept else self._guesses).pop(
                page
            )
        slot, last = self._take(), (length - 1) // PAGE_TOKENS - 1
        updates.fresh.append(slot)
        updates.copies.extend([] if source is None else [(source, slot)])
        guesses = {last - each for each in _PAGES_BEFORE_THE_END}
        self._running[owner] = _Running(slot, {last, cached // PAGE_TOKENS - 1}, guesses)

    def plan(
        self, owner: Hashable, path: Sequence[Page], start: int, stop: int
    ) -> tuple[int, list[tuple[int, int]]]:
        """Its slot, and the (position, slot) of each state to save among these tokens."""
        own, ending = self._running[owner], range(start // PAGE_TOKENS, stop // PAGE_TOKENS)
        for place in (*own.wanted, *ending[-1:], *own.guesses) if self._saves else ():
            is_new = place in ending and not self.has_state(path, (place + 1) * PAGE_TOKENS)
            if is_new and place not in own.saving and self.available:
                own.saving[place] = self._take()
        return own.slot, [((place + 1) * PAGE_TOKENS, x) for place, x in sorted(own.saving.items())]

    def advance(self, owner: Hashable, path: Sequence[Page]) -> None:
        """Note that the planned states are saved."""
        own = self._running[owner]
        for place, slot in sorted(own.saving.items()):
            self.drop(path[place])  # another sequence may have saved it in the same batch
            (self._kept if place in own.wanted else self._guesses)[path[place]] = slot
            if place not in own.wanted | own.guesses:
                if own.latest in self._guesses:
                    self._free.append(self._guesses.pop(own.latest))
                own.latest = path[place]
        own.saving.clear()

    def release(self, owner: Hashable) -> None:
        own = self._running.pop(owner)
        self._free += [own.slot, *own.saving.values()]

    def drop(self, page: Page) -> None:
        self._free += [saved.pop(page) for saved in (self._kept, self._guesses) if page in saved]

    def _take(self) -> int:
        if not self._free:
            has_many = len(self._guesses) > _GUESSES_SHARE * self.count or not self._kept
            self.drop(next(iter(self._guesses if has_many else self._kept)))
        return self._free.pop()
