"""Hold a run against its plan, term by term."""

import math

import numpy as np

from paceline.diagnose.exhibits import Table
from paceline.diagnose.findings import Recording
from paceline.diagnose.runs.records import Run
from paceline.spec.units import duration

_LEAST_MISS = 0.1  # of a step: about the planner's own error
_TERMS = {
    "passes": (
        "the passes",
        "`paceline profile` times each module, and `paceline probe --from` on this folder "
        "calibrates later plans.",
    ),
    "waiting": (
        "waiting",
        "`paceline probe` measures the links, and traces from `train --profile` show which "
        "collectives wait.",
    ),
    "optimiser": (
        "the optimiser",
        "Memory is slower than was assumed. `paceline probe` measures it.",
    ),
    "between steps": (
        "work between steps",
        "Put data.cache_dir on a local disk. `train --profile` shows what else the host does.",
    ),
}


def term_of(part: str) -> str:
    """The measured term that holds a part of a plan."""
    if part.endswith("traffic") or part in ("pipeline bubble", "tied embeddings", "weight copies"):
        return "waiting"
    return (
        "optimiser"
        if part in ("optimiser", "offloading")
        else part
        if part == "between steps"
        else "passes"
    )


def compare(run: Run, into: Recording) -> None:
    plan, phases = run.plan, run.phases
    if not (tokens := sum(each.tokens for each in run.usual)):
        return
    step_s = (
        sum(each.step_time_s for each in run.usual) / tokens * plan.tokens_per_s * plan.step_time_s
    )
    terms = {"step": (plan.step_time_s, step_s)}
    if phases is not None:
        rank = int(phases.passes_s.mean(0).argmax())
        timed = {
            "passes": phases.passes_s,
            "waiting": phases.seconds["wait"],
            "optimiser": phases.seconds["optimizer"],
        }
        measured = {
            term: float(np.mean(each[:, rank]) / phases.step_s.mean() * step_s)
            for term, each in timed.items()
        }
        measured["between steps"] = max(step_s - sum(measured.values()), 0)
        for term, seconds in measured.items():
            terms[term] = (
                sum(x for part, x in plan.time_parts_s.items() if term_of(part) == term),
                seconds,
            )
    traced = min((each.first_step or 0 for each in run.of("profiled")), default=math.inf)
    untraced = [each for each in run.usual if each.step < traced]  # the profiler takes memory too
    memory = (plan.peak_memory_gib, max(each.peak_memory_gib for each in untraced or run.usual))
    into.facts["plan"] = {
        f"{term.replace(' ', '_')}_s": {"planned": a, "measured": b}
        for term, (a, b) in terms.items()
    }
    into.facts["plan"]["peak_memory_gib"] = {"planned": memory[0], "measured": memory[1]}
    rows = [_row(term.capitalize(), *both, *map(duration, both)) for term, both in terms.items()]
    rows.append(_row("Peak memory", *memory, *(f"{each:,.2f} GiB" for each in memory)))
    note = "For a step of the planned size, on the busiest rank. Waiting includes any bubble."
    into.exhibits.append(Table("Against the plan", rows, note))
    for term, (planned, taken) in [*terms.items()][1:]:
        if (
            taken - planned >= _LEAST_MISS * step_s
            and step_s > (1 + _LEAST_MISS) * plan.step_time_s
        ):
            words, advice = _TERMS[term]
            into.find(
                f"More time goes to {words} than was planned",
                f"{duration(taken)} of a step's {duration(step_s)}, against {duration(planned)} of "
                f"{duration(plan.step_time_s)}.",
                advice,
                (taken - planned) / step_s,
            )
    if memory[1] > (1 + 2 * _LEAST_MISS) * memory[0]:
        into.find(
            "The run takes more memory than was planned",
            f"{memory[1]:,.2f} GiB against {memory[0]:,.2f}.",
            "`paceline probe --from` on this folder calibrates later plans.",
            1 - memory[0] / memory[1],
            "memory",
        )


def _row(term: str, planned: float, measured: float, *shown: str) -> dict[str, str]:
    change = f"{measured / planned - 1:+,.0%}" if planned else ""
    return {"Term": term, "Planned": shown[0], "Measured": shown[1], "Off by": change}
