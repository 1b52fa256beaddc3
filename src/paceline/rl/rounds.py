"""Tail batching, after RollPacker (arXiv 2509.21009): which prompts a step starts.

A prompt is identified by its position in the concatenated epochs. A short round starts more
prompts than it needs and defers the longest, until there are enough of those for a long round.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from paceline.data.loading.order import ExampleOrder


class Round(NamedTuple):
    started: tuple[int, ...]
    needed: int
    waiting: tuple[int, ...]
    """Prompts that were deferred before, and are not started now."""
    is_long: bool

    def deferred_after(self, taken: Collection[int]) -> tuple[int, ...]:
        return (*self.waiting, *(each for each in self.started if each not in taken))


def plan_round(order: ExampleOrder, step: int, deferred: tuple[int, ...], surplus: float) -> Round:
    """Choose a step's prompts. None is deferred past its epoch, or past the end of the run."""
    span = order.positions(step)
    needed, fresh = len(span), span.start + len(deferred)
    end = min((span.start // order.per_epoch + 1) * order.per_epoch, order.total)
    if len(deferred) >= needed or end - fresh < needed:
        started = (*deferred, *range(fresh, fresh + needed))[:needed]
        return Round(started, needed, deferred[needed:], is_long=bool(deferred))
    count = min(needed + math.ceil(needed * surplus), end - fresh)
    return Round(tuple(range(fresh, fresh + count)), needed, deferred, is_long=False)
