"""Time a pipeline schedule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paceline.planner.schedules import Pass, Schedule


class StageTimes(NamedTuple):
    """For one micro-batch."""

    forward_s: float
    input_gradient_s: float
    weight_gradient_s: float

    def of(self, kind: Pass) -> float:
        if kind == Pass.BACKWARD:
            return self.input_gradient_s + self.weight_gradient_s
        return self[(Pass.FORWARD, Pass.INPUT_GRADIENT, Pass.WEIGHT_GRADIENT).index(kind)]


@dataclass(frozen=True)
class Timeline:
    step_time_s: float
    peak_in_flight: list[int]
    """For each rank, the most forward passes whose activations it holds at once."""


def simulate(schedule: Schedule, stages: Sequence[StageTimes], transfer_s: float = 0) -> Timeline:
    """Each action starts when its rank is free and its input has come. Sending blocks nobody."""
    ranks, last = len(schedule), len(stages) - 1
    clocks, done, in_flight, peaks = [0.0] * ranks, [0] * ranks, [0] * ranks, [0] * ranks
    arrivals: dict[tuple[int, bool, int], float] = {}
    awake = list(range(ranks))
    while awake:
        rank = awake.pop()
        while done[rank] < len(schedule[rank]):
            stage, kind, micro_batch = schedule[rank][done[rank]]
            is_forward, start = kind == Pass.FORWARD, clocks[rank]
            if kind != Pass.WEIGHT_GRADIENT and (stage or not is_forward):
                if (arrival := arrivals.get((stage, is_forward, micro_batch))) is None:
                    break
                start = max(start, arrival)
            clocks[rank] = end = start + stages[stage].of(kind)
            done[rank] += 1
            in_flight[rank] += is_forward - (kind in (Pass.BACKWARD, Pass.WEIGHT_GRADIENT))
            peaks[rank] = max(peaks[rank], in_flight[rank])
            if is_forward and stage == last:
                arrivals[stage, False, micro_batch] = end
            elif kind != Pass.WEIGHT_GRADIENT and (stage or is_forward):
                receiver = stage + (1 if is_forward else -1)
                arrivals[receiver, is_forward, micro_batch] = end + transfer_s
                awake.append(receiver % ranks)
    for rank, actions in enumerate(schedule):
        if done[rank] < len(actions):
            raise ValueError(f"rank {rank} would wait for ever at {actions[done[rank]]}")
    return Timeline(max(clocks), peaks)
