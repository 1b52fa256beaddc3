"""From what each kind of unevenness costs, the slowdown and its cause."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from paceline.diagnose.arrays import Floats
from paceline.diagnose.exhibits import HeatMap, Table
from paceline.diagnose.findings import LEAST_SHARE, Recording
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
        "Deal documents by their cost, which grows with the square of their length, and not by "
        "their tokens.",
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
_MOST_ROWS, _MOST_COLUMNS = 128, 400
_LEAST_EXPLAINED = 0.25  # of all that unevenness costs, for a suspect to be named the cause


class Suspect(NamedTuple):
    title: str
    evidence: str
    step_s: float
    """With only this made even."""
    advice: str = ""
    """In place of the usual."""


def judge(step_s: float, even_s: float, suspects: dict[Cause, Suspect], into: Recording) -> None:
    gains = {cause: 1 - each.step_s / step_s for cause, each in suspects.items()}
    gains = dict(sorted(gains.items(), key=lambda item: -item[1]))
    least = max(LEAST_SHARE, _LEAST_EXPLAINED * (1 - even_s / step_s))
    known = [
        each for each, gain in gains.items() if gain >= least and each not in ("network", "noise")
    ]
    into.facts |= {"slowdown": round(step_s / even_s, 4), "cause": next(iter(known), None)}
    into.facts["gains"] = {cause: round(gain, 4) for cause, gain in gains.items()}
    into.figures["Against an even run"] = f"{step_s / even_s:.2f}x"
    rows = [{"If": "nothing changed", "Step": duration(step_s), "Change": ""}]
    for cause, gain in gains.items():
        title, evidence, seconds, advice = suspects[cause]
        condition, usual_advice = _WORDS[cause]
        rows.append({"If": condition, "Step": duration(seconds), "Change": f"{-gain:+z.1%}"})
        if gain >= LEAST_SHARE:
            evidence += (
                f" If {condition}, a step would take {duration(seconds)}, not {duration(step_s)}."
            )
            into.find(title, evidence, advice or usual_advice, gain)
    rows.append(
        {"If": "all were even", "Step": duration(even_s), "Change": f"{even_s / step_s - 1:+z.1%}"}
    )
    into.exhibits.append(
        Table("What unevenness costs", rows, "A simulation, from the measured times.")
    )


def heat_map(steps: Sequence[int], workers: Sequence[str], ratios: Floats, note: str) -> HeatMap:
    """`ratios` is (workers, steps). If they are too many, a cell is the slowest of several."""
    rows, columns = (
        np.arange(0, count, -(-count // most))
        for count, most in zip(ratios.shape, (_MOST_ROWS, _MOST_COLUMNS), strict=True)
    )
    cells = np.maximum.reduceat(np.maximum.reduceat(ratios, rows, 0), columns, 1)
    is_merged = len(rows) < len(workers)
    names = [workers[row] + " and on" * is_merged for row in rows]
    note += " A cell shows the slowest of those that it stands for." * (cells.size < ratios.size)
    return HeatMap("Each rank in each step", [int(steps[x]) for x in columns], names, cells, note)
