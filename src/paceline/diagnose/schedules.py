"""Draw a pipeline schedule as a Gantt chart."""

from collections.abc import Sequence

from paceline.diagnose.findings import Gantt, Span
from paceline.planner.pipeline.schedules import Action, Pass, make_schedule
from paceline.planner.pipeline.simulator import StageTimes, simulate

_MAX_ACTIONS = 4096
_KINDS = {
    Pass.FORWARD: "forward",
    Pass.BACKWARD: "backward",
    Pass.INPUT_GRADIENT: "backward",
    Pass.WEIGHT_GRADIENT: "weight gradient",
}


def draw_schedule(
    ranks: int, micro_batches: int, stages: Sequence[StageTimes], is_split: bool, source: str
) -> Gantt:
    """Simulate the schedule and chart it. `source` says where the stage times come from."""
    shown = min(micro_batches, max(3 * ranks, 16), max(_MAX_ACTIONS // (3 * len(stages)), 1))
    ends: list[tuple[Action, float]] = []
    simulate(make_schedule(ranks, shown, len(stages) // ranks, is_split), stages, ends=ends)
    spans = []
    for (stage, kind, micro_batch), end_s in sorted(ends, key=lambda each: each[0].stage % ranks):
        forward_s, input_s, weight_s = stages[stage]
        length_s = {
            Pass.FORWARD: forward_s,
            Pass.INPUT_GRADIENT: input_s,
            Pass.WEIGHT_GRADIENT: weight_s,
        }.get(kind, input_s + weight_s)
        start_ms, row = (end_s - length_s) * 1e3, f"Stage {stage % ranks}"
        spans.append(Span(row, start_ms, end_s * 1e3, _KINDS[kind], str(micro_batch)))
    fewer = f" It has {shown:,} of the {micro_batches:,} micro-batches." * (shown < micro_batches)
    note = f"A simulation of the planned schedule, from {source}, without transfers.{fewer}"
    return Gantt("The pipeline", spans, note)
