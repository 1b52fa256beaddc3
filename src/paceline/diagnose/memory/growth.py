"""Find a snapshot's steps, which it does not mark, and whether memory grows with each."""

from dataclasses import dataclass

import numpy as np

from paceline.diagnose.arrays import Ints, groups_of
from paceline.diagnose.memory.snapshots import History

_LEAST_STEPS = 3
_LEAST_SPREAD = 0.6  # the share of the record that the steps must cover
_MOST_UNEVEN = 0.2  # by which a step's length may differ from the usual


@dataclass(frozen=True)
class Growth:
    moments: Ints
    """The same point of each step."""
    bytes_per_step: int
    kept: Ints
    """The allocations of steps after the first that were never freed."""


def find_growth(history: History) -> Growth | None:
    """A step is the longest period at which some allocation recurs through most of the record."""
    made = np.flatnonzero(history.born > 0)
    depths = [
        len(each) if isinstance(each, list) else 0 for each in (history.frames[n] for n in made)
    ]
    kinds = history.sizes[made] * 1024 + np.minimum(np.array(depths, np.int64), 1023)
    recurring = (np.sort(history.born[made[rows]]) for rows in groups_of(kinds).values())
    regular = [each for each in recurring if _is_regular(each, len(history.actions))]
    if not regular:
        return None
    moments = min(regular, key=lambda each: (len(each), history.allocated[each].sum()))
    # The first step also makes the optimiser's state.
    rises = np.diff(history.allocated[moments])[1:]
    is_left = history.died > len(history.actions)
    kept = np.flatnonzero(is_left & (history.born >= moments[1]) & (history.born < moments[-1]))
    is_growing = (rises > 0).mean() > 0.5 and len(kept)
    return Growth(moments, int(rises.mean()) if is_growing else 0, kept)


def _is_regular(moments: Ints, count: int) -> bool:
    if len(moments) < _LEAST_STEPS:
        return False
    periods = np.diff(moments)
    period = np.median(periods)
    is_even = (np.abs(periods[1:] - period) <= _MOST_UNEVEN * period).all()
    return bool(is_even and period * len(moments) >= _LEAST_SPREAD * count)
