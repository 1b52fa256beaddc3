"""Detect stragglers from each rank's step times: which ranks are slow, from when and until when.

It is online change-point detection, on series of ratios that rise above 1 and recover.
Step times have heavy tails, so a series is judged only by how often it exceeds each of a few
thresholds. For each threshold, a CUSUM test (Page, 1954) compares the rate seen in healthy periods
with that of a slow series. The alarm limit is the log of the number of chances of a false alarm.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paceline.spec.errors import UserError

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

_BASELINE_STEPS, _MIN_BASELINE_STEPS = 128, 3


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


@dataclass(frozen=True)
class Slowdown:
    ranks: tuple[int, ...]
    """One rank that is slower than its peers, or a whole group that is slower than it was."""
    first_step: int
    last_step: int | None
    """None while the slowdown lasts."""
    factor: float


class Detector:
    """Detects stragglers. Give it every step's times, except warm-up, evaluation and saving."""

    def __init__(
        self,
        ranks: int = 1,
        *,
        groups: int = 1,
        least: float = 1.07,
        least_for_group: float = 1.1,
    ) -> None:
        """Split the ranks into `groups` equal blocks that do different work, such as stages.

        A rank is reported from a slowdown factor of `least`, and a group from `least_for_group`.
        """
        if not all(isinstance(each, int | np.integer) for each in (ranks, groups)):
            raise UserError("ranks and groups must be whole numbers.")
        if not (0 < groups <= ranks and ranks % groups == 0 and min(least, least_for_group) > 1):
            raise UserError("groups must divide ranks, and the least slowdowns must be above 1.")
        self._shape = (groups, ranks // groups)
        self._ranks = ChangePoints(ranks, least)
        self._groups = ChangePoints(groups, least_for_group)
        self._past = np.full((groups, _BASELINE_STEPS), np.nan)
        self._past_counts = np.zeros(groups, np.int64)
        self._steps: list[int] = []
        self._open: dict[tuple[int, ...], Slowdown] = {}

    @property
    def factors(self) -> Floats:
        """Each rank's current slowdown factor, which is 1 for a healthy rank."""
        return self._ranks.sizes * self._groups.sizes.repeat(self._shape[1])

    def observe(self, step: int, seconds: ArrayLike, work: ArrayLike = 1.0) -> list[Slowdown]:
        """Record one step, and return the slowdowns that it shows to have begun or ended.

        `seconds` is each rank's own time, without waiting for others, and `work` is what it did in
        that time, such as tokens. A rank with no work or no finite time is skipped.
        """
        taken, given = self._rows("seconds", seconds), self._rows("work", work)
        if np.size(seconds) != taken.size:
            raise UserError(f"seconds must be one number for each of {taken.size:,} ranks.")
        is_known = (taken > 0) & (given > 0) & np.isfinite(taken + given)
        paces = np.where(is_known, taken, np.nan) / np.where(is_known, given, 1)
        # The lower median, so that of two ranks the faster counts. NaN is sorted last.
        middle = np.maximum(is_known.sum(1, keepdims=True) - 1, 0) // 2
        typical = np.take_along_axis(paces.argsort(1), middle, 1)
        pace, work_then = (np.take_along_axis(each, typical, 1) for each in (paces, given))
        # Less work may take as long, because of fixed costs. That is no excuse for a rank that is
        # known to be slow, which may have been given less work on purpose.
        excuse = np.minimum(given / np.where(work_then > 0, work_then, 1), 1).ravel()
        ratios = (paces / pace).ravel() * np.where(self._ranks.sizes > 1, 1, excuse)

        self._steps = [*self._steps[-1023:], step]
        size = self._shape[1]
        found = [self._note((change.series,), change) for change in self._ranks.observe(ratios)]
        for change in self._groups.observe(self._against_past(pace[:, 0])):
            ranks = tuple(range(change.series * size, (change.series + 1) * size))
            found.append(self._note(ranks, change))
        return found

    def revise_past(self, factors: Sequence[float]) -> None:
        """Correct each group's baseline, given how slow a probe shows it to have been so far."""
        if len(factors) != len(self._past):
            raise UserError(f"factors must be one number for each of {len(self._past):,} groups.")
        revised = np.flatnonzero((np.array(factors) != 1) & (self._past_counts > 0))
        usual = np.nanmedian(self._past[revised], 1) / np.array(factors)[revised]
        # Replace the whole history, or slow steps before the detection would outvote it.
        self._past[revised], self._past_counts[revised] = usual[:, None], _BASELINE_STEPS

    def _against_past(self, paces: Floats) -> Floats:
        counts, groups = np.minimum(self._past_counts, _BASELINE_STEPS), np.arange(len(paces))
        usual = np.sort(self._past)[groups, counts // 2]
        healthy = np.flatnonzero((self._groups.sizes == 1) & ~np.isnan(paces))
        self._past[healthy, self._past_counts[healthy] % _BASELINE_STEPS] = paces[healthy]
        self._past_counts[healthy] += 1
        return np.where(counts >= _MIN_BASELINE_STEPS, paces / usual, np.nan)

    def _note(self, ranks: tuple[int, ...], change: ChangePoint) -> Slowdown:
        if change.has_ended:
            return replace(self._open.pop(ranks), last_step=self._step(change.steps_ago + 1))
        self._open[ranks] = Slowdown(ranks, self._step(change.steps_ago), None, change.size)
        return self._open[ranks]

    def _step(self, ago: int) -> int:
        return self._steps[max(len(self._steps) - 1 - ago, 0)]

    def _rows(self, name: str, values: ArrayLike) -> Floats:
        count = self._shape[0] * self._shape[1]
        try:
            return np.broadcast_to(np.asarray(values, np.float64), count).reshape(self._shape)
        except (TypeError, ValueError):
            raise UserError(f"{name} must be one number for each of {count:,} ranks.") from None
