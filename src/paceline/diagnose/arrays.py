"""What the analyses share in working on columns of numbers."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

T = TypeVar("T")

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

_ROWS_AT_ONCE = 1 << 14


class Cover:
    """The union of some intervals."""

    def __init__(self, starts: Floats, ends: Floats) -> None:
        order = starts.argsort(kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        is_first = np.ones(len(starts), bool)
        is_first[1:] = starts[1:] > reach[:-1]
        self.starts, self.ends = starts[is_first], reach[np.roll(is_first, -1)]
        self._before = np.append(0, np.cumsum(self.ends - self.starts))
        self.length = float(self._before[-1])

    def within(self, starts: Floats, ends: Floats) -> Floats:
        """How much of each of these intervals it covers."""
        return self._up_to(ends) - self._up_to(starts)

    def _up_to(self, times: Floats) -> Floats:
        begun = self.starts.searchsorted(times)
        to_come = np.maximum(np.append(-np.inf, self.ends)[begun] - times, 0)
        lengths: Floats = self._before[begun] - to_come
        return lengths


def latest(times: Floats, moments: Floats) -> Ints:
    """For each moment, the index of the last of the unsorted `times` up to it, or -1."""
    order = times.argsort(kind="stable")
    return np.append(-1, order)[times[order].searchsorted(moments, "right")]


def nearest(times: Floats, moments: Floats) -> Ints:
    """For each moment, the index of the closest of the sorted `times`."""
    return ((times[1:] + times[:-1]) / 2).searchsorted(moments)


def groups_of(keys: Ints) -> dict[int, Ints]:
    """The places of each key, in order."""
    order = keys.argsort(kind="stable")
    values, firsts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, firsts[1:]), strict=False))


def totals(pairs: Iterable[tuple[T, float]]) -> dict[T, float]:
    """The sum for each key, the largest first."""
    sums: dict[T, float] = defaultdict(float)
    for key, value in pairs:
        sums[key] += value
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def stretches(holds: Bools) -> list[tuple[int, int]]:
    """The start and stop of each run of true values."""
    turns = np.flatnonzero(np.diff(holds, prepend=False, append=False)).tolist()
    return list(zip(turns[::2], turns[1::2], strict=True))


def running_median(values: Floats, reach: int) -> Floats:
    """Over `reach` neighbours on each side."""
    windows = sliding_window_view(np.pad(values, reach, "reflect"), 2 * reach + 1)
    starts = range(0, len(values), _ROWS_AT_ONCE)
    return np.concatenate([np.median(windows[at : at + _ROWS_AT_ONCE], 1) for at in starts])


def lower_median(values: Floats, axis: int) -> Floats:
    """Of two, the smaller counts as the healthy one. The axis is kept."""
    return np.take(np.sort(values, axis), [(values.shape[axis] - 1) // 2], axis)
