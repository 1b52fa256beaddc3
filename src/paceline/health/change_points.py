"""Online change-point detection: when each of many series of ratios rises above 1, and recovers.

Step times have heavy tails, so a series is judged only by how often it exceeds each of a few
thresholds. For each threshold, a CUSUM test (Page, 1954) compares the rate seen in healthy periods
with that of a slow series. The alarm limit is the log of the number of chances of a false alarm.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_THRESHOLDS = np.array([1.05, 1.12, 1.25, 1.5])[:, None]
# Floors on the healthy rates. Real noise comes in bursts, so a small rise must last longer.
_MIN_RATES = np.array([0.15, 0.08, 0.04, 0.02])[:, None]
_SLOW_RATE = 0.85  # the assumed rate at which a slow series exceeds a threshold
_MAX_RATE = 0.4  # the highest such rate of a healthy series
_PRIOR_STEPS = 30  # the weight of the floors, as a prior, in steps
_STEPS_TO_A_FALSE_ALARM = 1e6  # over all series, if steps were independent
_LARGE = 1.3  # a rise above this is sized over the short window
_SHORT_WINDOW, _LONG_WINDOW = 5, 21
_HISTORY = 64


class ChangePoint(NamedTuple):
    series: int
    has_ended: bool
    steps_ago: int  # how many steps ago the change happened, where 0 is the latest step
    size: float


class ChangePoints:
    """Tracks `count` series, and reports each rise whose median is at least `least`."""

    def __init__(self, count: int, least: float) -> None:
        self.sizes = np.ones(count)  # the current level of each series, or 1 if it has not risen
        self._least, self._limit = least, np.log(count * _STEPS_TO_A_FALSE_ALARM)
        self._history, self._now = np.ones((_HISTORY, count)), -1
        self._windows = np.zeros(count, np.int64)
        # Since each test was last at 0: its log-likelihood ratio, its steps and its exceedances.
        self._evidence, self._steps, self._passes = np.zeros((3, len(_THRESHOLDS), count))
        self._healthy_steps = np.full((len(_THRESHOLDS), 1), float(_PRIOR_STEPS))
        self._healthy_passes = _MIN_RATES * _PRIOR_STEPS

    def observe(self, ratios: Floats) -> list[ChangePoint]:
        """Add one ratio per series (NaN if unknown), and return the changes that this reveals."""
        is_known = ~np.isnan(ratios)
        self._now = (self._now + 1) % _HISTORY
        self._history[self._now] = np.where(is_known, ratios, self.sizes)
        is_up = self.sizes > 1
        self._test(ratios > _THRESHOLDS, is_known & ~is_up)
        return [*self._follow(np.flatnonzero(is_up)), *self._confirm()]

    def _test(self, has_passed: NDArray[np.bool_], counts: NDArray[np.bool_]) -> None:
        rates = np.clip(self._healthy_passes / self._healthy_steps, _MIN_RATES, _MAX_RATE)
        up, down = np.log(_SLOW_RATE / rates), np.log((1 - _SLOW_RATE) / (1 - rates))
        self._evidence += np.where(has_passed, up, down) * counts
        self._steps += counts
        self._passes += has_passed & counts
        is_healthy = self._evidence <= 0
        self._healthy_steps += (self._steps * is_healthy).sum(1, keepdims=True)
        self._healthy_passes += (self._passes * is_healthy).sum(1, keepdims=True)
        for each in (self._evidence, self._steps, self._passes):
            each *= ~is_healthy

    def _confirm(self) -> list[ChangePoint]:
        suspects = np.flatnonzero(self._evidence.max(0) > self._limit)
        thresholds = self._evidence[:, suspects].argmax(0)
        steps = self._steps[thresholds, suspects].astype(np.int64)
        sizes = self._medians(suspects, np.minimum(steps, _HISTORY))
        for each in (self._evidence, self._steps, self._passes):
            each[:, suspects] = 0
        is_large = sizes >= self._least
        found, steps, sizes = suspects[is_large], steps[is_large], sizes[is_large]
        self.sizes[found], self._windows[found] = sizes, steps
        rows = zip(found.tolist(), (steps - 1).tolist(), sizes.tolist(), strict=True)
        return [ChangePoint(series, False, ago, size) for series, ago, size in rows]

    def _follow(self, up: NDArray[np.int64]) -> list[ChangePoint]:
        before = self.sizes[up]
        # A small rise needs a long window to be sized, without steps from when it was large.
        most = np.where(before > _LARGE, _SHORT_WINDOW, _LONG_WINDOW)
        self._windows[up] = windows = np.minimum(self._windows[up] + 1, most)
        sizes = self._medians(up, windows)
        has_ended = sizes < self._least**0.75
        self.sizes[up] = np.where(has_ended, 1, sizes)
        rows = zip(*(each[has_ended].tolist() for each in (up, windows // 2, before)), strict=True)
        return [ChangePoint(series, True, ago, size) for series, ago, size in rows]

    def _medians(self, series: NDArray[np.int64], windows: NDArray[np.int64]) -> Floats:
        ago = np.arange(windows.max(initial=1))
        recent = self._history[((self._now - ago) % _HISTORY)[:, None], series].T
        ordered = np.sort(np.where(ago < windows[:, None], recent, np.inf))
        medians: Floats = ordered[np.arange(len(series)), (windows - 1) // 2]
        return medians
