"""What differs between two runs' logs."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from paceline.diagnose.exhibits import Lines, Table
from paceline.diagnose.findings import Recording, compare_steps, short
from paceline.diagnose.logs.explain import step_timers
from paceline.diagnose.logs.log import Log
from paceline.spec.units import duration

T = TypeVar("T")

_MOST_ROWS, _MOST_NAMED, _LEAST_TIMER_CHANGE = 40, 4, 0.05


def compare(first: Log, second: Log, names: tuple[str, str]) -> Recording:
    found = Recording("comparison", "The second log against the first")
    logs = {"First": first, "Second": second}
    timers = _differences(*map(step_timers, logs.values()))
    timers = {
        k: (a, b)
        for k, (a, b) in timers.items()
        if abs((a or 0) - (b or 0)) > _LEAST_TIMER_CHANGE * max(a or 0, b or 0)
    }
    timers = dict(
        sorted(timers.items(), key=lambda item: -abs((item[1][0] or 0) - (item[1][1] or 0)))
    )
    settings, versions = (
        _differences(first.settings, second.settings),
        _differences(first.versions, second.versions),
    )
    hosts = [sorted(first.hosts - second.hosts), sorted(second.hosts - first.hosts)]
    times = {name: log.step_times() for name, log in logs.items()}
    medians = [
        float(np.median(each)) if len(each) and is_timed else None
        for _, each, is_timed in times.values()
    ]
    found.facts["comparison"] = {
        "step_time_s": medians,
        "settings": settings,
        "versions": versions,
        "hosts": hosts,
        "timers_ms": timers,
    }

    changes = [(name, *(x or "" for x in both)) for name, both in (versions | settings).items()]
    changes += [("hosts of one only", *(", ".join(each[:8]) for each in hosts))] * any(hosts)
    changes += [
        (name, *("" if x is None else duration(x / 1e3) for x in both))
        for name, both in timers.items()
    ]
    in_both = [
        f"{name} ({short(one, 30)}, then {short(other, 30)})"
        for name, one, other in changes
        if one and other
    ]
    evidence = (
        "They differ in "
        f"{'; '.join(in_both[:_MOST_NAMED])}{', and more' * (len(in_both) > _MOST_NAMED)}."
        if in_both
        else "Nothing that both logs state differs."
    )
    advice = (
        "Change one difference at a time."
        if in_both
        else "Keep the logs from their start, with NCCL_DEBUG=INFO, to have their settings, "
        "versions and hosts."
    )
    before, after = medians
    if before and after:
        title, medians_are, share = compare_steps((before, after), names, "run")
        found.find(title, f"{medians_are}. {evidence}", advice, share)
        found.exhibits.append(
            Lines("Step time", "Step", "Seconds", {name: each[:2] for name, each in times.items()})
        )
    else:
        found.find("The two logs cannot be compared in speed", evidence, advice)
    if losses := {name: log.series("loss") for name, log in logs.items() if log.values.get("loss")}:
        found.exhibits.append(Lines("Loss", "Step", "Loss", losses))
    rows = [
        {"What": short(name, 48), "First": short(one, 40) or "-", "Second": short(other, 40) or "-"}
        for name, one, other in changes
    ]
    more = f"--json has the other {len(rows) - _MOST_ROWS:,}." * (len(rows) > _MOST_ROWS)
    found.exhibits.append(Table("What differs", rows[:_MOST_ROWS], more))
    return found


def _differences(
    one: Mapping[str, T], other: Mapping[str, T]
) -> dict[str, tuple[T | None, T | None]]:
    return {
        name: (one.get(name), other.get(name))
        for name in [*one, *other]
        if one.get(name) != other.get(name)
    }
