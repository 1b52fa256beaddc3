"""A run's metrics by step, in one form for every trainer."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from paceline.diagnose.arrays import Floats

_MAX_STEP, _LARGEST = 1 << 40, 1e30
_MIN_REDONE_LINES = 10  # a log that goes back by more lines than this has restarted

_STEP_TIME = (
    r"(train_)?((step|iter|iteration)_(time|duration)|(elapsed_)?time_per_(step|iteration))"
)
_LONGEST_STEP_S = 1e5
# Trainers' names for each quantity, and the factor that converts it to Paceline's unit.
_NAMES = {
    r"(lm_|train_|training_|(loss_metrics_)?global_avg_)?loss": ("loss", 1),
    r"(train_)?grad(ient)?_norm": ("grad_norm", 1),
    rf"({_STEP_TIME}|time|dt)_ms": ("seconds", 1e-3),
    rf"{_STEP_TIME}(_s|_sec|_seconds)?": ("seconds", 1),
    r"time_metrics_end_to_end_s|seconds|duration|dt": ("seconds", 1),
    r"wall_?time|timestamp|time(_s)?|elapsed(_time)?(_s)?|(train_)?runtime|relative_time": (
        "clock",
        1,
    ),
    r"(train_)?(tps|wps|throughput(_tps)?|(tokens|samples)_(per_)?(s|sec|second))": ("rate", 1),
    r"(global_)?batch_size|tokens": ("work", 1),
}
STEP_NAMES = r"(?:train_|trainer_)?(?:global_)?(?:steps?|iter|iteration)"


@cache
def quantity(name: str) -> tuple[str, float] | None:
    """Return the quantity that a logged name stands for and its unit's factor, if it is known."""
    plain = re.sub(r"[^a-z0-9]+", "_", name[:200].lower()).strip("_")
    if re.fullmatch(STEP_NAMES, plain):
        return "step", 1
    return next((found for pattern, found in _NAMES.items() if re.fullmatch(pattern, plain)), None)


def number(value: Any) -> float | None:
    """Parse a number, or return None. Huge and infinite values become NaN, as for a bad loss."""
    try:
        found = None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return found if found is None or abs(found) < _LARGEST else math.nan


class _Job(NamedTuple):
    values: dict[str, dict[int, float]]
    restarts: list[tuple[int, int]]
    reached: int


@dataclass
class StepLog:
    trainer: str = ""
    values: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    """The values by quantity and step. A step that was repeated has its latest values."""
    timers: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """The samples of each of Megatron's timers, in milliseconds on the slowest rank."""
    settings: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    hosts: set[str] = field(default_factory=set)
    network: dict[str, str] = field(default_factory=dict)
    """The first line of each kind in which NCCL says how it communicates."""
    failures: dict[str, str] = field(default_factory=dict)
    """The first line of each kind that says why the job ended."""
    restarts: list[tuple[int, int]] = field(default_factory=list)
    """For each restart, the step that it went back to and the step that had been reached."""
    warnings: list[str] = field(default_factory=list)
    _reached: int = 0
    _earlier: _Job | None = None  # the longest of the attempts before the log last started over

    def add(self, step: Any, named: Iterable[tuple[str, Any]]) -> None:
        """Record one step's values, skipping those whose names are unknown."""
        if (at := number(step)) is None or not 0 <= at < _MAX_STEP:
            return
        found = [(quantity(name) or ("", 1), number(given)) for name, given in named]
        if any(kind == "loss" and value is not None for (kind, _), value in found):
            self._note_restart(int(at))
        for (kind, factor), value in found:
            if kind not in ("", "step") and value is not None:
                self.values[kind][int(at)] = value * factor

    def choose_job(self) -> None:
        """Keep the longest job. A log that starts over and gets less far holds a second job."""
        if self._earlier and self._earlier.reached > self._reached:
            self.warnings.append(
                f"begins again after step {self._earlier.reached:,}, and then gets only to step "
                f"{self._reached:,}. That is taken for another job, and is left out."
            )
            self.values, self.restarts, self._reached = self._earlier
        self._earlier = None

    def _note_restart(self, step: int) -> None:
        """Record a restart if the steps go far back. Ranks' lines may be slightly out of order."""
        losses = self.values["loss"]
        is_far_back = (self._reached - step) * len(losses) > _MIN_REDONE_LINES * self._reached
        if step in losses and is_far_back:
            if step == next(iter(losses)):  # the very first step, so this may be another job
                if not self._earlier or self._reached >= self._earlier.reached:
                    self._earlier = _Job(self.values, [*self.restarts], self._reached)
                self.values = defaultdict(dict)
            self.restarts.append((step, self._reached))
            self._reached = step
        self._reached = max(self._reached, step)

    def work(self, steps: Floats) -> Floats:
        """Return each step's batch size or tokens, or ones. Running totals are differenced."""
        known, sizes = self.series("work")
        if len(known) > 2 and (np.diff(sizes) > 0).all():
            sizes = np.diff(sizes, prepend=np.nan) / np.diff(known, prepend=np.nan)
            sizes[0] = sizes[1]
        sizes = sizes[np.isin(known, steps)]
        return sizes if len(sizes) == len(steps) and (sizes >= 1).all() else np.ones(len(steps))

    def series(self, name: str) -> tuple[Floats, Floats]:
        """Return the steps and the values of one quantity."""
        items = sorted(self.values.get(name, {}).items())
        steps, values = np.array(items, float).reshape(-1, 2).T
        return steps, values

    def step_times(self) -> tuple[Floats, Floats, bool]:
        """Return the steps, their times, and whether the times are seconds or only relative."""
        steps, times = self.series("seconds")
        if not len(steps):
            steps, times = self.series("clock")
            # A `time` column that does not keep rising is each step's duration, not a clock.
            if 3 * (np.diff(times) < 0).sum() < len(times) - 1 and np.diff(times).any():
                steps, times = steps[1:], np.diff(times) / np.diff(steps)
            elif times.max(initial=0) > _LONGEST_STEP_S:
                times = times * 0
        is_timed = bool((times > 0).sum() > len(times) / 2)
        if not is_timed:
            steps, rates = self.series("rate")
            times = 1 / np.where(rates > 1e-30, rates, np.nan)
        return steps[times > 1e-30], times[times > 1e-30], is_timed
