"""The KV cache of layers with a sliding window, of which a sequence holds only its window.

Each of these pages belongs to a page of the prefix tree. One that has left the window stays cached
until it is evicted, and a prefix can be reused where the window before its end is still there.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from paceline.inference.pages import Page, PoolUpdates
from paceline.spec.model.mixers import PAGE_TOKENS


def pages_for_window(window: int) -> int:
    """The most pages that one token's window touches."""
    return -(-(window - 1) // PAGE_TOKENS) + 1


@dataclass(slots=True)
class _Slot:
    number: int
    filled: int = 0
    holders: int = 0


class WindowPages:
    def __init__(self, count: int, window: int) -> None:
        """Pages are numbered from 1. Page 0 stays zero, and stands for those that are not held."""
        self.count, self._window, self._free = count, window, list(range(count, 0, -1))
        self._slots: dict[Page, _Slot] = {}
        self._idle: dict[Page, None] = {}
        """Least recently used first."""
        self._held: dict[Hashable, range] = {}
        """For each sequence, the places in its path whose pages it holds."""

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def has_window(self, path: Sequence[Page], position: int) -> bool:
        """Whether all that the token at `position` sees before itself is cached."""
        return all(
            (slot := self._slots.get(path[place])) is not None
            and slot.filled >= min(position - place * PAGE_TOKENS, PAGE_TOKENS)
            for place in reversed(range(self._first(position), -(-position // PAGE_TOKENS)))
        )

    def needed(self, position: int, length: int) -> int:
        """The most pages that a sequence of this length takes, to go on from `position`."""
        return min(
            -(-length // PAGE_TOKENS) - self._first(position), pages_for_window(self._window)
        )

    def begin(
        self,
        owner: Hashable,
        path: Sequence[Page],
        position: int,
        copied: int | None,
        updates: PoolUpdates,
    ) -> None:
        """Hold the window of the token at `position`. Its page starts as the page `copied`."""
        self._held[owner] = range(first := self._first(position), first)
        self.cover(owner, path, position + 1, updates)
        if copied:
            updates.copies.append((copied, self._slots[path[position // PAGE_TOKENS]].number))

    def cover(self, owner: Hashable, path: Sequence[Page], stop: int, updates: PoolUpdates) -> int:
        """Hold pages for the tokens up to `stop`. Return how far the available ones reach."""
        held = self._held[owner]
        for page in path[held.stop : -(-stop // PAGE_TOKENS)]:
            if not self.available and not (page in self._slots and self._slots[page].holders):
                break
            if page not in self._slots:
                if not self._free:
                    self.drop(next(iter(self._idle)))
                self._slots[page] = _Slot(self._free.pop())
                updates.fresh.append(self._slots[page].number)
            self._slots[page].holders += 1
            self._idle.pop(page, None)
            held = self._held[owner] = range(held.start, held.stop + 1)
        return min(stop, held.stop * PAGE_TOKENS)

    def number_of(self, page: Page) -> int:
        return self._slots[page].number

    def numbers(self, owner: Hashable, path: Sequence[Page]) -> list[int]:
        held = self._held[owner]
        return [0] * held.start + [self._slots[path[place]].number for place in held]

    def advance(self, owner: Hashable, path: Sequence[Page], start: int, stop: int) -> None:
        """Note that these tokens are computed, and let go of what the next one does not see."""
        for place in range(start // PAGE_TOKENS, -(-stop // PAGE_TOKENS)):
            slot = self._slots[path[place]]
            slot.filled = max(slot.filled, min(stop - place * PAGE_TOKENS, PAGE_TOKENS))
        held, first = self._held[owner], self._first(stop)
        self._let_go(path[held.start : first])
        self._held[owner] = range(first, held.stop)

    def release(self, owner: Hashable, path: Sequence[Page]) -> None:
        held = self._held.pop(owner)
        self._let_go(path[held.start : held.stop])

    def drop(self, page: Page) -> None:
        if page in self._slots:
            del self._idle[page]
            self._free.append(self._slots.pop(page).number)

    def _let_go(self, pages: Sequence[Page]) -> None:
        for page in pages:
            self._slots[page].holders -= 1
            if not self._slots[page].holders:
                self._idle[page] = None

    def _first(self, position: int) -> int:
        """The place of the first page that the token at `position` sees."""
        return max(position - self._window + 1, 0) // PAGE_TOKENS
