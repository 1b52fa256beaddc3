"""NumPy helpers that the analyses share."""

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

_ROWS_PER_BATCH = 1 << 14


class Intervals:
    """The union of some intervals, as sorted intervals that do not overlap."""

    def __init__(self, starts: Floats, ends: Floats) -> None:
        order = starts.argsort(kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        is_first = np.ones(len(starts), bool)
        is_first[1:] = starts[1:] > reach[:-1]
        self.starts, self.ends = starts[is_first], reach[np.roll(is_first, -1)]
        self._before = np.append(0, np.cumsum(self.ends - self.starts))
        self.length = float(self._before[-1])

    def within(self, starts: Floats, ends: Floats) -> Floats:
        """Return the length of each given interval that the union covers."""
        return self._up_to(ends) - self._up_to(starts)

    def _up_to(self, times: Floats) -> Floats:
        begun = self.starts.searchsorted(times)
        to_come = np.maximum(np.append(-np.inf, self.ends)[begun] - times, 0)
        lengths: Floats = self._before[begun] - to_come
        return lengths


def latest(times: Floats, moments: Floats) -> Ints:
    """For each moment, return the index of the latest of `times` (unsorted) up to it, or -1."""
    order = times.argsort(kind="stable")
    return np.append(-1, order)[times[order].searchsorted(moments, "right")]


def nearest(times: Floats, moments: Floats) -> Ints:
    """For each moment, return the index of the closest of `times`, which must be sorted."""
    return ((times[1:] + times[:-1]) / 2).searchsorted(moments)


def group_indices(keys: Ints) -> dict[int, Ints]:
    """Map each distinct key to the indices at which it occurs, in ascending order."""
    order = keys.argsort(kind="stable")
    values, firsts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, firsts[1:]), strict=False))


def sum_by_key(pairs: Iterable[tuple[T, float]]) -> dict[T, float]:
    """Sum the values by key, and order the keys by descending sum."""
    sums: dict[T, float] = defaultdict(float)
    for key, value in pairs:
        sums[key] += value
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def true_runs(holds: Bools) -> list[tuple[int, int]]:
    """Return the (start, stop) of each run of true values."""
    turns = np.flatnonzero(np.diff(holds, prepend=False, append=False)).tolist()
    return list(zip(turns[::2], turns[1::2], strict=True))


def running_median(values: Floats, reach: int) -> Floats:
    """Return the median of each value and its `reach` neighbours on each side."""
    windows = sliding_window_view(np.pad(values, reach, "reflect"), 2 * reach + 1)
    starts = range(0, len(values), _ROWS_PER_BATCH)
    return np.concatenate([np.median(windows[at : at + _ROWS_PER_BATCH], 1) for at in starts])


def lower_median(values: Floats, axis: int) -> Floats:
    """Return the median along `axis`, which is kept. Of two middle values, take the smaller."""
    return np.take(np.sort(values, axis), [(values.shape[axis] - 1) // 2], axis)
