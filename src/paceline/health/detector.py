"""Detect stragglers from each rank's step times: which ranks are slow, from when and until when."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from paceline.health.change_points import ChangePoint, ChangePoints, Floats
from paceline.spec.errors import UserError

_BASELINE_STEPS, _MIN_BASELINE_STEPS = 128, 3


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
