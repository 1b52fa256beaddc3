"""A run folder, as facts, findings and exhibits."""

import dataclasses

import numpy as np

from paceline.diagnose.exhibits import Bars, Gantt, Lines, Table
from paceline.diagnose.findings import Recording
from paceline.diagnose.logs import explain as logs
from paceline.diagnose.logs.log import Log
from paceline.diagnose.runs import against_plan, post_training
from paceline.diagnose.runs.incidents import MARKED, find_incidents
from paceline.diagnose.runs.records import Event, Run, read_run
from paceline.diagnose.schedules import draw_schedule
from paceline.diagnose.timelines import phases as timelines
from paceline.diagnose.timelines.phases import Phases
from paceline.planner.pipeline.simulator import StageTimes
from paceline.spec.credentials import redacted
from paceline.spec.errors import UserError
from paceline.spec.run.folder import RunFolder

_MOST_RANKS, _MOST_EVENTS = 16, 40
_MOST_STAGES = 1024  # of a schedule that is drawn
_PARTS = {"wait": "waiting", "optimizer": "optimiser", "gc": "garbage"}


def explain(folder: RunFolder) -> tuple[Recording, Log]:
    run, found = read_run(folder), Recording("run", str(folder.path), [str(folder.path)])
    log, marked = _log(run, found), [each for each in run.of(*MARKED) if each.step is not None]
    found.figures["Layout"] = run.plan.layout
    if "samples" in (curves := post_training.read_curves(run)) and run.steps:
        post_training.explain_rewards(run, curves, found)
        find_incidents(run, found)
        found.exhibits += [*_optimiser(run), _memory(run), _events(marked), _settings(log)]
        return found, log
    marks = [(each.step or 0, each.event.replace("_", " ")) for each in marked]
    logs.explain(
        log, found, marks, "The report's heat map and events show whether it was one rank, or all."
    )
    if run.usual:
        tokens, seconds = np.sum([(each.tokens, each.step_time_s) for each in run.usual], 0)
        found.figures["Tokens a second"] = f"{tokens / seconds:,.0f}"
    if rates := [each.mfu for each in run.usual if each.mfu is not None]:
        found.figures["MFU"] = f"{np.median(rates):.0%}"
    find_incidents(run, found)
    _add_held_out(run, found)
    post_training.explain_preferences(curves, found)
    if run.phases is not None:
        found.exhibits.append(_breakdown(run.phases))
        if run.layout.devices > 1:
            timelines.explain(run.phases, run.layout, run.plan.micro_batches, found)
        if 1 < run.layout.pp <= _MOST_STAGES // (run.plan.stages_per_rank or 1):
            found.exhibits.append(_schedule(run, run.phases))
    against_plan.compare(run, found)
    if run.steps:
        found.exhibits += [*_optimiser(run), _memory(run)]
    found.exhibits += [_events(marked), _settings(log)]
    return found, log


def _optimiser(run: Run) -> list[Lines]:
    steps = [each.step for each in run.steps]
    curves = {
        "Learning rate": np.array([each.lr for each in run.steps], float),
        "Gradient norm": np.array([each.grad_norm for each in run.steps], float),
    }
    return [Lines(x, "Step", x, {x: (steps, y)}, is_from_zero=True) for x, y in curves.items()]


def _settings(log: Log) -> Table:
    from paceline.spec.settings.run_file import values_of
    from paceline.spec.settings.sections import RunSettings

    defaults = values_of(RunSettings())
    rows = [{"Setting": k, "Value": x} for k, x in log.settings.items() if x != str(defaults[k])]
    note = "Those that are not at their defaults."
    return Table("Settings", rows, note, is_detail=True, is_prose=True)


def _events(marked: list[Event]) -> Table:
    rows = [
        {
            "Event": x.event.replace("_", " "),
            "Step": f"{x.step:,}",
            "Rank": "" if x.rank is None else str(x.rank),
            "Cause": x.cause or "",
        }
        for x in marked[-_MOST_EVENTS:]
    ]
    note = f"The last {_MOST_EVENTS}; events.jsonl has all." * (len(marked) > _MOST_EVENTS)
    return Table("Events", rows, note, is_detail=True)


def _log(run: Run, into: Recording) -> Log:
    from paceline.spec.settings.run_file import load_settings, values_of  # pydantic is slow to load

    log = Log("Paceline", hosts={each.host for each in run.of("worker_started") if each.host})
    for each in run.steps:
        values = {
            "step_time_s": each.step_time_s,
            "tokens": each.tokens or 1,
            "tps": each.tokens / each.step_time_s,
        }
        log.add(each.step, [*values.items(), ("loss", each.loss), ("grad_norm", each.grad_norm)])
    try:
        settings = values_of(load_settings(run.folder.settings_file))
        log.settings = {
            name: str(redacted(value)) for name, value in settings.items() if name != "output.dir"
        }
        into.figures["Model"] = settings["model.name"].removesuffix("/model").rpartition("/")[2]
    except UserError as error:
        into.warnings.append(str(error))
    return log


def _add_held_out(run: Run, into: Recording) -> None:
    losses = {
        x.step: x.loss for x in run.of("evaluated") if x.step is not None and x.loss is not None
    }
    if (
        losses
        and into.exhibits
        and isinstance(chart := into.exhibits[0], Lines)
        and chart.title == "Loss"
    ):
        series = {**chart.series, "Held out": ([*losses], [*losses.values()])}
        into.exhibits[0] = dataclasses.replace(chart, series=series)


def _breakdown(phases: Phases) -> Bars:
    busiest = np.argsort(phases.seconds["wait"].mean(0), kind="stable")[:_MOST_RANKS]
    ranks = np.sort(busiest)
    parts = {
        _PARTS.get(name, name): (each.mean(0)[ranks] * 1e3).tolist()
        for name, each in phases.seconds.items()
    }
    note = "In a mean step."
    if len(ranks) < phases.flops.shape[1]:
        note += f" These are the {len(ranks)} ranks that wait least."
    return Bars("Where the time went", "ms", [f"Rank {n}" for n in ranks], parts, note)


def _schedule(run: Run, phases: Phases) -> Gantt:
    plan, ranks = run.plan, run.layout.pp
    chunks = plan.stages_per_rank or 1
    forward, backward = (
        np.median(phases.seconds[name], 0).reshape(ranks, -1).max(1) / (chunks * plan.micro_batches)
        for name in ("forward", "backward")
    )
    stages = [
        StageTimes(there, back / 2, back / 2) for there, back in zip(forward, backward, strict=True)
    ]
    return draw_schedule(
        ranks,
        plan.micro_batches,
        stages * chunks,
        plan.schedule == "zero_bubble",
        "the measured passes",
    )


def _memory(run: Run) -> Lines:
    steps, planned = [each.step for each in run.steps], run.plan.peak_memory_gib
    series = {
        "Peak": (steps, [each.peak_memory_gib for each in run.steps]),
        "Planned": ([steps[0], steps[-1]], [planned] * 2),
    }
    return Lines(
        "Memory",
        "Step",
        "GiB",
        series,
        is_from_zero=True,
        note="On the fullest rank." + " The profiler takes memory too." * bool(run.of("profiled")),
    )
