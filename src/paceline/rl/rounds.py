"""Tail batching, after RollPacker (arXiv 2509.21009): which prompts a step starts.

Prompts are known by their positions in the epochs laid end to end. A short round starts more than
it needs and puts the longest off, until enough of those have gathered for a round of their own.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from paceline.data.loading.order import ExampleOrder


class Round(NamedTuple):
    started: tuple[int, ...]
    needed: int
    waiting: tuple[int, ...]
    """Put off before, and not started now."""
    is_long: bool

    def deferred_after(self, taken: Collection[int]) -> tuple[int, ...]:
        return (*self.waiting, *(each for each in self.started if each not in taken))


def plan_round(order: ExampleOrder, step: int, deferred: tuple[int, ...], surplus: float) -> Round:
    """No prompt is put off past its epoch, or past the end of the run."""
    span = order.positions(step)
    needed, fresh = len(span), span.start + len(deferred)
    end = min((span.start // order.per_epoch + 1) * order.per_epoch, order.total)
    if len(deferred) >= needed or end - fresh < needed:
        started = (*deferred, *range(fresh, fresh + needed))[:needed]
        return Round(started, needed, deferred[needed:], is_long=bool(deferred))
    count = min(needed + math.ceil(needed * surplus), end - fresh)
    return Round(tuple(range(fresh, fresh + count)), needed, deferred, is_long=False)
