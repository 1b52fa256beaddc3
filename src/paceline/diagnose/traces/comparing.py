"""What differs between two jobs' traces."""

import re
from collections import defaultdict

from paceline.diagnose.arrays import totals
from paceline.diagnose.exhibits import Bars, Table
from paceline.diagnose.findings import Recording, compare_steps, short
from paceline.diagnose.traces.job import Job
from paceline.spec.units import duration

_PARTS = {"compute": "compute_us", "communication": "exposed_comm_us", "idle": "idle_us"}
_TOP = 10


def compare(jobs: tuple[Job, Job], names: tuple[str, str]) -> Recording:
    """All figures are for one step."""
    found = Recording("comparison", "The second trace against the first")
    before, after = (max(job.replay.measured_us, 1e-3) for job in jobs)
    parts = {
        part: [job.mean(key) / job.steps_in_span for job in jobs] for part, key in _PARTS.items()
    }
    times = [defaultdict(float, _by_operation(job)) for job in jobs]
    changes = {name: times[1][name] - times[0][name] for name in times[0] | times[1]}
    top = sorted(changes, key=lambda name: -abs(changes[name]))[:_TOP]
    found.facts["comparison"] = {
        "step_us": [before, after],
        "parts_us": parts,
        "kernels": [{"name": name, "time_us": [each[name] for each in times]} for name in top],
    }
    moved = ", ".join(
        f"{part} {_signed(second - first)}" for part, (first, second) in parts.items()
    )
    most = "".join(f" The largest change is in {short(x)}: {_signed(changes[x])}." for x in top[:1])
    title, steps_are, share = compare_steps((before / 1e6, after / 1e6), names, "trace")
    found.find(
        title,
        f"{steps_are}: {moved}.{most}",
        "Start from the part that moved most. A few steps are a small sample, so confirm a change "
        "of a percent or two with step logs.",
        share,
    )
    rows = [
        {"Name": short(name, 64)}
        | {
            label: duration(each[name] / 1e6)
            for label, each in zip(("First", "Second"), times, strict=True)
        }
        | {"Change": _signed(changes[name])}
        for name in top
    ]
    in_ms = {part: [us / 1e3 for us in both] for part, both in parts.items()}
    found.exhibits = [
        Bars("A step in each", "ms", ["First", "Second"], in_ms),
        Table("What changed most, in a step", rows),
    ]
    return found


def _by_operation(job: Job) -> dict[str, float]:
    """Inductor numbers its kernels anew with each change to a model."""
    return totals(
        (re.sub(r"^(triton_.*)_\d+$", r"\1", name), time_us / job.steps_in_span)
        for name, time_us in job.times_us.items()
    )


def _signed(time_us: float) -> str:
    return f"{'+' if time_us >= 0 else '-'}{duration(abs(time_us) / 1e6)}"
