"""Build a pipeline schedule for measured times, as Adaptra does (arXiv 2504.19232).

A stock schedule has just enough micro-batches in flight for links that take no time. Here each
stage may run further ahead, and always does the most urgent action whose input is ready. The
backward pass is split, so that weight gradients fill the waits.
"""

import heapq
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from paceline.planner.pipeline.schedules import Action, Pass, Schedule
from paceline.planner.pipeline.simulator import StageTimes


class Timing(NamedTuple):
    """The measured times and the memory limit that a schedule is built from."""

    stages: tuple[StageTimes, ...]
    transfers_s: tuple[float, ...]
    """The transfer time from each rank to the next, and from the last to the first."""
    most_held: int
    """Micro-batches whose activations a stage may hold at once."""


@lru_cache(maxsize=16)
def adapted(timing: Timing, micro_batches: int) -> tuple[Schedule, float]:
    """The schedule, and the time that it takes."""
    stages, ranks, last = timing.stages, len(timing.transfers_s), len(timing.stages) - 1
    # When each micro-batch's input comes to each stage, and how many of each pass are done.
    inputs = [[0.0] * micro_batches * (stage == 0) for stage in range(last + 1)]
    gradients: list[list[float]] = [[] for _ in stages]
    forwards, backwards, finished = ([0] * len(stages) for _ in range(3))
    links, free = [0.0] * (2 * ranks), [0.0] * ranks
    schedule: Schedule = [[] for _ in range(ranks)]
    waking = [(0.0, 0)]

    def send(arrivals: list[float], link: int, to: int, now: float) -> None:
        links[link] = max(links[link], now) + timing.transfers_s[link % ranks]
        arrivals.append(links[link])
        heapq.heappush(waking, (links[link], to % ranks))

    def has_come(arrivals: list[float], done: int, now: float) -> bool:
        return done < len(arrivals) and arrivals[done] <= now

    def choose(mine: range, now: float) -> Action | None:
        for stage in mine:
            if has_come(gradients[stage], backwards[stage], now):
                return Action(stage, Pass.INPUT_GRADIENT, backwards[stage])
        for stage in reversed(mine):
            has_room = forwards[stage] - finished[stage] < timing.most_held
            if has_room and has_come(inputs[stage], forwards[stage], now):
                return Action(stage, Pass.FORWARD, forwards[stage])
        waiting = (stage for stage in mine if finished[stage] < backwards[stage])
        return next((Action(each, Pass.WEIGHT_GRADIENT, finished[each]) for each in waiting), None)

    while waking:
        now, rank = heapq.heappop(waking)
        if now < free[rank] or not (action := choose(range(rank, last + 1, ranks), now)):
            continue
        stage, (forward_s, input_s, weight_s) = action.stage, stages[action.stage]
        if action.kind is Pass.FORWARD:
            now += forward_s
            forwards[stage] += 1
            if stage == last:
                gradients[stage].append(now)
            else:
                send(inputs[stage + 1], rank, rank + 1, now)
        elif action.kind is Pass.INPUT_GRADIENT:
            now += input_s
            backwards[stage] += 1
            if stage:
                send(gradients[stage - 1], ranks + (rank - 1) % ranks, rank - 1, now)
        else:
            now += weight_s
            finished[stage] += 1
        free[rank] = now
        schedule[rank].append(action)
        heapq.heappush(waking, (now, rank))
    return schedule, max(free)


def best_timing(
    stages: Sequence[StageTimes], transfers_s: Sequence[float], micro_batches: int, most_held: int
) -> Timing:
    """A `Timing` with no more micro-batches in flight than keep the slowest rank busy."""
    ranks = len(transfers_s)
    pace = max(sum(map(sum, stages[rank::ranks])) for rank in range(ranks))
    crossings = (transfers_s[stage % ranks] for stage in range(len(stages) - 1))
    round_trip = sum(map(sum, stages)) + 2 * sum(crossings)
    # Twice what the steady state needs leaves enough weight gradients to fill the drain with.
    held = min(2 * math.ceil(round_trip / pace), micro_batches, most_held)
    return Timing(tuple(stages), tuple(transfers_s), max(held, 1))
