"""Find where each of many series of ratios rises above 1 for good, and where it comes back.

Step times have heavy tails, so a series is judged only by how often it passes each of a few bars.
For each bar that is a CUSUM test (Page, 1954) of the rate seen in healthy stretches against that of
a slow series. The limit is the log of the chances that there are for a false alarm.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BARS = np.array([1.05, 1.12, 1.25, 1.5])[:, None]
# However quiet the past was, real noise comes in bursts. So a small rise must last longer.
_LEAST_RATES = np.array([0.15, 0.08, 0.04, 0.02])[:, None]
_SLOW_RATE = 0.85  # at which a slow series is taken to pass a bar
_MOST_RATE = 0.4  # and a healthy one at most
_PRIOR_STEPS = 30  # what the least rates count for, until real steps outweigh them
_STEPS_TO_A_FALSE_ALARM = 1e6  # over all series, if steps were independent
_LARGE = 1.3  # a rise above this is sized over the short window
_SHORT_WINDOW, _LONG_WINDOW = 5, 21
_HISTORY = 64


class Turn(NamedTuple):
    series: int
    has_ended: bool
    steps_ago: int
    """When it turned, where 0 is the latest step."""
    size: float


class ChangePoints:
    def __init__(self, count: int, least: float) -> None:
        """A rise counts if its median is at least `least`."""
        self.sizes = np.ones(count)
        """How high each series is now, or 1 if it is not up."""
        self._least, self._limit = least, np.log(count * _STEPS_TO_A_FALSE_ALARM)
        self._history, self._now = np.ones((_HISTORY, count)), -1
        self._windows = np.zeros(count, np.int64)
        # Since each test was last at 0: its evidence, and the steps and passes that it rests on.
        self._evidence, self._steps, self._passes = np.zeros((3, len(_BARS), count))
        self._healthy_steps = np.full((len(_BARS), 1), float(_PRIOR_STEPS))
        self._healthy_passes = _LEAST_RATES * _PRIOR_STEPS

    def observe(self, ratios: Floats) -> list[Turn]:
        """NaN stands for a step that says nothing of its series."""
        is_known = ~np.isnan(ratios)
        self._now = (self._now + 1) % _HISTORY
        self._history[self._now] = np.where(is_known, ratios, self.sizes)
        is_up = self.sizes > 1
        self._test(ratios > _BARS, is_known & ~is_up)
        return [*self._follow(np.flatnonzero(is_up)), *self._confirm()]

    def _test(self, has_passed: NDArray[np.bool_], counts: NDArray[np.bool_]) -> None:
        rates = np.clip(self._healthy_passes / self._healthy_steps, _LEAST_RATES, _MOST_RATE)
        up, down = np.log(_SLOW_RATE / rates), np.log((1 - _SLOW_RATE) / (1 - rates))
        self._evidence += np.where(has_passed, up, down) * counts
        self._steps += counts
        self._passes += has_passed & counts
        is_healthy = self._evidence <= 0
        self._healthy_steps += (self._steps * is_healthy).sum(1, keepdims=True)
        self._healthy_passes += (self._passes * is_healthy).sum(1, keepdims=True)
        for each in (self._evidence, self._steps, self._passes):
            each *= ~is_healthy

    def _confirm(self) -> list[Turn]:
        suspects = np.flatnonzero(self._evidence.max(0) > self._limit)
        bars = self._evidence[:, suspects].argmax(0)
        steps = self._steps[bars, suspects].astype(np.int64)
        sizes = self._medians(suspects, np.minimum(steps, _HISTORY))
        for each in (self._evidence, self._steps, self._passes):
            each[:, suspects] = 0
        is_large = sizes >= self._least
        found, steps, sizes = suspects[is_large], steps[is_large], sizes[is_large]
        self.sizes[found], self._windows[found] = sizes, steps
        columns = (each.tolist() for each in (found, steps - 1, sizes))
        return [Turn(series, False, ago, size) for series, ago, size in zip(*columns, strict=True)]

    def _follow(self, up: NDArray[np.int64]) -> list[Turn]:
        before = self.sizes[up]
        # A small rise needs many steps to be sized, but none from while it was large.
        most = np.where(before > _LARGE, _SHORT_WINDOW, _LONG_WINDOW)
        self._windows[up] = windows = np.minimum(self._windows[up] + 1, most)
        sizes = self._medians(up, windows)
        has_ended = sizes < self._least**0.75
        self.sizes[up] = np.where(has_ended, 1, sizes)
        columns = (each[has_ended].tolist() for each in (up, windows // 2, before))
        return [Turn(series, True, ago, size) for series, ago, size in zip(*columns, strict=True)]

    def _medians(self, series: NDArray[np.int64], windows: NDArray[np.int64]) -> Floats:
        ago = np.arange(windows.max(initial=1))
        recent = self._history[((self._now - ago) % _HISTORY)[:, None], series].T
        ordered = np.sort(np.where(ago < windows[:, None], recent, np.inf))
        medians: Floats = ordered[np.arange(len(series)), (windows - 1) // 2]
        return medians
