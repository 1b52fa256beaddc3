"""Rank the causes of imbalance by what each costs, and report them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from paceline.diagnose.arrays import Floats
from paceline.diagnose.findings import MIN_SHARE, HeatMap, Recording, Table
from paceline.spec.units import duration

Cause = Literal["worker", "stage", "sequence_lengths", "gc", "network", "noise"]

_WORDS: dict[Cause, tuple[str, str]] = {
    "worker": (
        "workers were as fast as their peers",
        "Check that machine's clocks, temperature and other processes, and leave it out if it "
        "stays slow.",
    ),
    "stage": (
        "stages were even",
        "Move layers off that stage. The last one also has the output layer and the loss.",
    ),
    "sequence_lengths": (
        "micro-batches were even",
        "Distribute documents by their cost, which grows with the square of their length, and not "
        "by their tokens.",
    ),
    "gc": (
        "garbage were collected in step",
        "Call gc.disable(), and collect on all ranks at the same step.",
    ),
    "network": (
        "transfers took their usual time",
        "Look for a congested or flapping link. `paceline probe` tests them all.",
    ),
    "noise": (
        "passes did not vary at random",
        "Trace a few steps with the PyTorch profiler to see which operations vary.",
    ),
}
_MAX_ROWS, _MAX_COLUMNS = 128, 400
_MIN_EXPLAINED = 0.25  # the share of the whole loss that the main cause must explain


class WhatIf(NamedTuple):
    title: str
    evidence: str
    step_s: float  # the step time with only this cause removed
    advice: str = ""  # replaces the cause's default advice


def report_causes(
    step_s: float, even_s: float, suspects: dict[Cause, WhatIf], out: Recording
) -> None:
    gains = {cause: 1 - each.step_s / step_s for cause, each in suspects.items()}
    gains = dict(sorted(gains.items(), key=lambda item: -item[1]))
    least = max(MIN_SHARE, _MIN_EXPLAINED * (1 - even_s / step_s))
    known = [x for x, gain in gains.items() if gain >= least and x not in ("network", "noise")]
    out.facts |= {"slowdown": round(step_s / even_s, 4), "cause": next(iter(known), None)}
    out.facts["gains"] = {cause: round(gain, 4) for cause, gain in gains.items()}
    out.summary["Against an even run"] = f"{step_s / even_s:.2f}x"
    rows = [{"If": "nothing changed", "Step": duration(step_s), "Change": ""}]
    for cause, gain in gains.items():
        title, evidence, seconds, advice = suspects[cause]
        condition, usual_advice = _WORDS[cause]
        rows.append({"If": condition, "Step": duration(seconds), "Change": f"{-gain:+z.1%}"})
        if gain >= MIN_SHARE:
            evidence += (
                f" If {condition}, a step would take {duration(seconds)}, not {duration(step_s)}."
            )
            out.add_finding(title, evidence, advice or usual_advice, gain)
    change = f"{even_s / step_s - 1:+z.1%}"
    rows.append({"If": "all were even", "Step": duration(even_s), "Change": change})
    note = "A simulation, from the measured times."
    out.panels.append(Table("What unevenness costs", rows, note))


def heat_map(steps: Sequence[int], workers: Sequence[str], ratios: Floats, note: str) -> HeatMap:
    """Chart `ratios`, of shape (workers, steps). If it is large, cells are merged by maximum."""
    rows, columns = (
        np.arange(0, count, -(-count // most))
        for count, most in zip(ratios.shape, (_MAX_ROWS, _MAX_COLUMNS), strict=True)
    )
    cells = np.maximum.reduceat(np.maximum.reduceat(ratios, rows, 0), columns, 1)
    is_merged = len(rows) < len(workers)
    names = [workers[row] + " and on" * is_merged for row in rows]
    note += " A cell shows the slowest of those that it stands for." * (cells.size < ratios.size)
    return HeatMap("Each rank in each step", [int(steps[x]) for x in columns], names, cells, note)
