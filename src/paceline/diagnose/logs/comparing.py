"""Compare two runs' step logs."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from paceline.diagnose.findings import Lines, Recording, Table, compare_steps, truncate
from paceline.diagnose.logs.explain import step_timers
from paceline.diagnose.logs.log import StepLog
from paceline.spec.units import duration

T = TypeVar("T")

_MAX_ROWS, _MAX_NAMED = 40, 4
_MIN_TIMER_CHANGE = 0.05


def compare(first: StepLog, second: StepLog, names: tuple[str, str]) -> Recording:
    found = Recording("comparison", "The second log against the first")
    logs = {"First": first, "Second": second}
    times = {name: log.step_times() for name, log in logs.items()}
    before, after = (
        float(np.median(each)) if len(each) and is_timed else None
        for _, each, is_timed in times.values()
    )
    facts, changes = _changes(first, second)
    found.facts["comparison"] = {"step_time_s": [before, after]} | facts
    evidence, advice = _in_words(changes)
    if before and after:
        title, medians_are, share = compare_steps((before, after), names, "run")
        found.add_finding(title, f"{medians_are}. {evidence}", advice, share)
        series = {name: each[:2] for name, each in times.items()}
        found.panels.append(Lines("Step time", "Step", "Seconds", series))
    else:
        found.add_finding("The two logs cannot be compared in speed", evidence, advice)
    if losses := {name: log.series("loss") for name, log in logs.items() if log.values.get("loss")}:
        found.panels.append(Lines("Loss", "Step", "Loss", losses))
    shown = ((name, truncate(one, 40), truncate(other, 40)) for name, one, other in changes)
    rows = [
        {"What": truncate(name, 48), "First": one or "-", "Second": other or "-"}
        for name, one, other in shown
    ]
    more = f"--json has the other {len(rows) - _MAX_ROWS:,}." * (len(rows) > _MAX_ROWS)
    found.panels.append(Table("What differs", rows[:_MAX_ROWS], more))
    return found


def _changes(first: StepLog, second: StepLog) -> tuple[dict[str, object], list[tuple[str, ...]]]:
    """Return the differences as facts, and as (name, first value, second value) rows."""
    settings = _differences(first.settings, second.settings)
    versions = _differences(first.versions, second.versions)
    hosts = [sorted(first.hosts - second.hosts), sorted(second.hosts - first.hosts)]
    timers = _changed_timers(first, second)
    rows = [(name, *(x or "" for x in both)) for name, both in (versions | settings).items()]
    if any(hosts):
        rows.append(("hosts of one only", *(", ".join(each[:8]) for each in hosts)))
    for name, both in timers.items():
        rows.append((name, *("" if x is None else duration(x / 1e3) for x in both)))
    return {"settings": settings, "versions": versions, "hosts": hosts, "timers_ms": timers}, rows


def _changed_timers(
    first: StepLog, second: StepLog
) -> dict[str, tuple[float | None, float | None]]:
    """Return the timers that differ between the logs, the largest change first."""
    timers, gaps = _differences(step_timers(first), step_timers(second)), {}
    for name, both in timers.items():
        shorter, longer = sorted(each or 0 for each in both)
        if longer - shorter > _MIN_TIMER_CHANGE * longer:
            gaps[name] = longer - shorter
    return {name: timers[name] for name in sorted(gaps, key=lambda name: -gaps[name])}


def _in_words(changes: list[tuple[str, ...]]) -> tuple[str, str]:
    """Return the evidence and the advice for these differences."""
    in_both = [
        f"{name} ({truncate(one, 30)}, then {truncate(other, 30)})"
        for name, one, other in changes
        if one and other
    ]
    if not in_both:
        return (
            "Nothing that both logs state differs.",
            "Keep the logs from their start, with NCCL_DEBUG=INFO, to have their settings, "
            "versions and hosts.",
        )
    listed = "; ".join(in_both[:_MAX_NAMED]) + ", and more" * (len(in_both) > _MAX_NAMED)
    return f"They differ in {listed}.", "Change one difference at a time."


def _differences(
    one: Mapping[str, T], other: Mapping[str, T]
) -> dict[str, tuple[T | None, T | None]]:
    both = {name: (one.get(name), other.get(name)) for name in [*one, *other]}
    return {name: pair for name, pair in both.items() if pair[0] != pair[1]}
