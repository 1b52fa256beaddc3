"""Turn a job's traces into facts, findings and charts, and compare two jobs."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from paceline.diagnose.arrays import Intervals, sum_by_key
from paceline.diagnose.findings import Bars, Gantt, Recording, Span, Table, compare_steps, truncate
from paceline.diagnose.traces.causes import default_changes, find_causes
from paceline.diagnose.traces.collectives import MIN_WAIT_US
from paceline.diagnose.traces.job import TracedJob
from paceline.diagnose.traces.replay import Change
from paceline.spec.units import counted, duration, named, scaled

_TOP, _MAX_ROWS = 10, 16
_MAX_ERROR = 0.05  # of a replay, before it gets a warning
_PIXELS = 1500  # across the timeline
_PARTS = {"compute": "compute_us", "communication": "exposed_comm_us", "idle": "idle_us"}


def explain(job: TracedJob, changes: Sequence[Change]) -> Recording:
    paths = [str(work.trace.path) for work in job.works]
    is_alike = len({Path(each).is_absolute() for each in paths}) == 1
    found = Recording("traces", (os.path.commonpath(paths) or ".") if is_alike else paths[0], paths)
    found.timeline, found.warnings = job.timeline, _warnings(job, found.name)
    replay, asked = job.replay, dict.fromkeys([*changes, *default_changes(job)])
    steps_us = {change: replay.step_us(change) for change in asked}
    parts = sum_by_key((tag.part.name.lower(), x) for tag, x in replay.critical_shares().items())
    top = [*job.times_us.items()][:_TOP]
    device = job.works[0].trace.device or "GPU" if job.is_on_gpu else "CPU"
    found.facts = {
        "ranks": [
            asdict(each)
            | {"clock_offset_us": round(offset, 2), "waiting_caused_us": round(caused, 2)}
            for each, offset, caused in zip(
                job.breakdowns, job.offsets_us, job.waiting_caused_us.tolist(), strict=True
            )
        ],
        "replay": {
            "measured_us": round(replay.measured_us, 2),
            "replayed_us": round(replay.replayed_us, 2),
            "steps": min(len(work.steps) for work in job.works),
            "critical_path": {part: round(float(share), 4) for part, share in parts.items()},
            "what_if": [{"change": x.flag, "step_us": round(us, 2)} for x, us in steps_us.items()],
        },
        "kernels": [{"name": x, "time_us": round(us, 2), "count": job.counts[x]} for x, us in top],
        "collectives": [asdict(each) for each in job.traffic],
        "missing_ranks": _missing(job),
    }
    found.summary = {
        "Ranks": f"{len(job.works):,} x {device}",
        "A step" if job.has_steps else "The trace": duration(replay.measured_us / 1e6),
        "Computing": f"{job.mean('compute_us') / job.span_us:.0%}",
        "Exposed communication": f"{job.mean('exposed_comm_us') / job.span_us:.0%}",
        "Idle": f"{job.mean('idle_us') / job.span_us:.0%}",
    }
    find_causes(job, steps_us, found)
    shown = _shown(job)
    found.panels = [_bars(job, shown), _activity(job, shown), _ranks(job, shown)]
    found.panels += [_changes(job, steps_us, parts), _collectives(job), _operations(job)]
    return found


def _missing(job: TracedJob) -> list[int]:
    size = max(job.works[0].trace.world_size, job.ranks[-1] + 1 if len(job.ranks) > 1 else 0)
    return sorted({*range(size)} - {*job.ranks})


def _warnings(job: TracedJob, name: str) -> list[str]:
    lines = [line for work in job.works for line in work.trace.warnings]
    if missing := _missing(job):
        lines.append(
            f"{name} has no trace of {named('rank', missing)}. Waiting for them counts as transfer."
        )
    numbers = np.concatenate([x.numbers[x.ends - x.starts > MIN_WAIT_US] for x in job.collectives])
    if len(job.works) > 1 and (alone := int((numbers < 0).sum())) > len(numbers) / 5:
        lines.append(
            f"In {name}, {alone:,} of {counted(len(numbers), 'communication event')} were paired "
            "with no other rank's. Waiting in them counts as transfer."
        )
    streams = {len({*work.trace.lane[work.comm].tolist()}) for work in job.works}
    is_ambiguous = len(job.works) > 2 and max(streams) > 1
    if is_ambiguous and not any(key.group for key in job.collectives[0].keys):
        lines.append(f"{name} does not name its process groups, so ranks may be paired wrongly.")
    replay = job.replay
    if (error := abs(replay.replayed_us / max(replay.measured_us, 1e-3) - 1)) > _MAX_ERROR:
        lines.append(f"The replay of {name} is {error:.0%} off, so its predictions are rough.")
    return lines


def _shown(job: TracedJob) -> list[int]:
    """Return the indices of the ranks to show: those that idle or keep others waiting most."""
    concern = job.waiting_caused_us + [each.idle_us for each in job.breakdowns]
    return sorted(np.argsort(-concern, kind="stable")[:_MAX_ROWS].tolist())


def _some_of(job: TracedJob) -> str:
    is_all = len(job.works) <= _MAX_ROWS
    return "" if is_all else f"The {_MAX_ROWS} ranks that are idle or keep others waiting most."


def _bars(job: TracedJob, shown: list[int]) -> Bars:
    rows = [job.breakdowns[index] for index in shown]
    parts = {
        "compute": [x.compute_us / 1e3 for x in rows],
        "communication": [x.exposed_comm_us / 1e3 for x in rows],
        "copy": [(x.non_compute_us - x.exposed_comm_us) / 1e3 for x in rows],
    }
    for cause in dict.fromkeys(cause for x in rows for cause in x.idle_causes_us):
        parts[f"idle: {cause}"] = [x.idle_causes_us.get(cause, 0) / 1e3 for x in rows]
    note = f"Communication and copies count where no computing hides them. {_some_of(job)}"
    return Bars("Where the time went", "ms", [f"Rank {x.rank}" for x in rows], parts, note)


def _activity(job: TracedJob, shown: list[int]) -> Gantt:
    spans, blur = [], job.span_us / _PIXELS
    for work in (job.works[index] for index in shown):
        for kind, events in (("compute", work.compute), ("communication", work.comm)):
            busy = Intervals(work.trace.start[events], work.trace.end[events] + blur)
            starts, ends = (busy.starts / 1e3).tolist(), ((busy.ends - blur) / 1e3).tolist()
            times = zip(starts, ends, strict=True)
            spans += [Span(f"Rank {work.trace.rank}", *each, kind) for each in times]
    gap = duration(blur / 1e6)
    note = f"On one clock. Gaps under {gap} are closed; --perfetto has every event."
    return Gantt("Timeline", spans, note)


def _ranks(job: TracedJob, shown: list[int]) -> Table:
    rows = []
    for index in shown:
        each = job.breakdowns[index]
        caused = job.waiting_caused_us[index]
        offset = job.offsets_us[index]
        rows.append(
            {
                "Rank": str(each.rank),
                "Span": duration(each.span_us / 1e6),
                "Compute": duration(each.compute_us / 1e6),
                "Communication": duration(each.comm_us / 1e6) * bool(each.comm_us),
                "Hidden": "" if each.overlap_pct is None else f"{each.overlap_pct:.0f}%",
                "Idle": duration(each.idle_us / 1e6),
                "Kept others waiting": duration(caused / 1e6) * bool(caused),
                "Clock moved": f"{offset / 1e3:+,.2f} ms" * bool(offset),
            }
        )
    return Table("Ranks", rows, _some_of(job))


def _changes(job: TracedJob, steps_us: dict[Change, float], parts: dict[str, float]) -> Table:
    replay = job.replay
    rows = [{"If": "nothing changed", "Step": duration(replay.replayed_us / 1e6), "Change": ""}]
    rows += [
        {"If": str(change), "Step": duration(us / 1e6), "Change": f"{-replay.gain(us):+z.1%}"}
        for change, us in steps_us.items()
    ]
    path = ", ".join(f"{share:.0%} {part}" for part, share in parts.items() if share >= 0.005)
    note = f"A simulation; the measured step is {duration(replay.measured_us / 1e6)}."
    return Table("Replay", rows, note + f" The critical path is {path}." * bool(path))


def _collectives(job: TracedJob) -> Table:
    rows = [
        {
            "Collective": each.kind,
            "Ranks": str(each.group_size or ""),
            "Count": f"{each.count:,.0f}",
            "Size": scaled(each.mean_bytes, "B") if each.mean_bytes else "",
            "Transfer": duration(each.transfer_us / 1e6),
            "Waiting": duration(each.waiting_us / 1e6) * bool(each.waiting_us),
            "Bus GB/s": f"{each.bus_gb_per_s:,.{1 if each.bus_gb_per_s > 10 else 3}f}"
            if each.bus_gb_per_s
            else "",
        }
        for each in job.traffic[:_TOP]
    ]
    note = "On a mean rank. A transfer starts when its last rank has arrived."
    return Table("Collectives", rows, note)


def _operations(job: TracedJob) -> Table:
    rows = [
        {
            "Name": truncate(name, 64),
            "Count": f"{job.counts[name]:,.0f}",
            "Time": duration(time_us / 1e6),
            "Of the span": f"{time_us / job.span_us:.1%}",
        }
        for name, time_us in [*job.times_us.items()][:_TOP]
    ]
    return Table("Top kernels" if job.is_on_gpu else "Top operators", rows, "On a mean rank.")


def compare(jobs: tuple[TracedJob, TracedJob], names: tuple[str, str]) -> Recording:
    """Compare the step time and its parts. All figures are per step."""
    found = Recording("comparison", "The second trace against the first")
    before, after = (max(job.replay.measured_us, 1e-3) for job in jobs)
    parts = {part: [x.mean(key) / x.steps_in_span for x in jobs] for part, key in _PARTS.items()}
    times = [defaultdict(float, _by_operation(job)) for job in jobs]
    changes = {name: times[1][name] - times[0][name] for name in times[0] | times[1]}
    top = sorted(changes, key=lambda name: -abs(changes[name]))[:_TOP]
    found.facts["comparison"] = {
        "step_us": [before, after],
        "parts_us": parts,
        "kernels": [{"name": name, "time_us": [each[name] for each in times]} for name in top],
    }
    moved = ", ".join(f"{part} {_signed(new - old)}" for part, (old, new) in parts.items())
    most = "".join(
        f" The largest change is in {truncate(x)}: {_signed(changes[x])}." for x in top[:1]
    )
    title, steps_are, share = compare_steps((before / 1e6, after / 1e6), names, "trace")
    found.add_finding(
        title,
        f"{steps_are}: {moved}.{most}",
        "Start from the part that moved most. A few steps are a small sample, so confirm a change "
        "of a percent or two with step logs.",
        share,
    )
    rows = [
        {"Name": truncate(name, 64)}
        | {
            label: duration(each[name] / 1e6)
            for label, each in zip(("First", "Second"), times, strict=True)
        }
        | {"Change": _signed(changes[name])}
        for name in top
    ]
    in_ms = {part: [us / 1e3 for us in both] for part, both in parts.items()}
    found.panels = [
        Bars("A step in each", "ms", ["First", "Second"], in_ms),
        Table("What changed most, in a step", rows),
    ]
    return found


def _by_operation(job: TracedJob) -> dict[str, float]:
    """Return each operation's time per step, without Inductor's unstable kernel numbers."""
    return sum_by_key(
        (re.sub(r"^(triton_.*)_\d+$", r"\1", name), time_us / job.steps_in_span)
        for name, time_us in job.times_us.items()
    )


def _signed(time_us: float) -> str:
    return f"{'+' if time_us >= 0 else '-'}{duration(abs(time_us) / 1e6)}"
