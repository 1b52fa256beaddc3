"""What each response would save, from one step's times. Pure functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from paceline.data.loading.partition import shares_for
from paceline.health.change_points import Floats
from paceline.health.links import Pair
from paceline.health.phases import Phases
from paceline.health.policy import FREE_PRICE_S, MoveLayers, Option, Rebalance, Reschedule
from paceline.health.recutting import cut_for_speeds
from paceline.planner.pipeline.adapting import Timing, adapted, best_timing
from paceline.planner.pipeline.schedules import make_schedule
from paceline.planner.pipeline.simulator import StageTimes, simulate
from paceline.planner.pipeline.stages import stage_costs
from paceline.spec.cluster.layout import Layout

_LEAST_SPEED, _NEGLIGIBLE_SHARE = 0.1, 0.03


@dataclass(frozen=True)
class Step:
    seconds: float
    phases: Phases
    examples: int
    micro_batches: int
    is_disturbed: bool = False
    """By warming up or by a save, or because it was skipped."""

    @property
    def overhead_s(self) -> float:
        """What the busiest rank has waited."""
        return max(self.seconds - float(self.phases.busy_s.max()), 0)


def rebalancing(
    step: Step, layout: Layout, factors: Floats, now: tuple[float, ...] | None, tries_even: bool
) -> list[Option]:
    """A hand of examples goes at the pace of the slowest rank that shares it.

    `now` has the speeds that are being dealt by, or is None for even hands.
    """
    slowest = factors.reshape(layout.pp, layout.data_ranks, -1).max((0, 2))
    speeds = np.maximum(slowest.min() / slowest, _LEAST_SPEED)
    if speeds.min() == 1 and now is None:
        return []
    even = np.ones(len(speeds))
    before, evenly, after = (
        (shares_for(step.examples, each) / speeds).max()
        for each in (even if now is None else np.array(now), even, speeds)
    )
    each_s = float(step.phases.passes_s.max() / before)
    # A small hand looks slow for its fixed costs, so only even hands can show a full recovery.
    if tries_even or (evenly - after) * each_s < _NEGLIGIBLE_SHARE * step.seconds:
        return [Option(Rebalance(None), 0, (before - evenly) * each_s, undoes=True)] if now else []
    response = Rebalance(tuple(speeds.round(3).tolist()))
    price_s = step.seconds / 4 if now else FREE_PRICE_S  # or noise would do
    return [Option(response, price_s, (before - after) * each_s)]


@dataclass(frozen=True)
class PipelineState:
    stages: tuple[range, ...]
    planned_stages: tuple[range, ...]
    is_split: bool
    """Whether the planned schedule is the zero-bubble one."""
    timing: Timing | None
    layer_costs: Sequence[int]
    head_cost: int
    most_held: int
    """The micro-batches' activations, each of one planned stage, that a rank has room for."""
    most_layers: int
    """That a rank has room for."""

    def costs(self, stages: Sequence[range]) -> list[int]:
        return stage_costs(self.layer_costs, self.head_cost, stages)


def stage_times(
    step: Step, state: PipelineState, ranks: int, stages: Sequence[range], is_even: bool
) -> list[StageTimes]:
    """For any cut of the layers, at the pace that each rank's slowest member has just shown.

    A stage of few layers seems slow for its fixed costs. So if all are known to be alike, the best
    pace counts for any other cut.
    """
    costs = np.array(state.costs(state.stages), float)
    held = costs.reshape(-1, ranks).sum(0) * step.micro_batches
    passes = (step.phases.forward_s, step.phases.backward_s)
    paces = np.array([each.reshape(ranks, -1).max(1) / held for each in passes]).T
    if is_even and tuple(stages) != state.stages:
        paces[:] = paces[paces.sum(1).argmin()]
    times = (paces[stage % ranks] * cost for stage, cost in enumerate(state.costs(stages)))
    return [StageTimes(float(there), float(back / 2), float(back / 2)) for there, back in times]


def transfers(seconds: Mapping[Pair, float], layout: Layout) -> list[float]:
    """From each pipeline rank to the next, on the slowest of the links that do that."""
    slowest = [0.0] * layout.pp
    for pair, taken in seconds.items():
        if pair.kind == "pipeline":
            rank = pair.first // layout.stage_ranks
            slowest[rank] = max(slowest[rank], taken)
    return [slowest[0]] * 2 if layout.pp == 2 else slowest


def reshaping(
    step: Step,
    state: PipelineState,
    transfers_s: Sequence[float],
    factors: Floats,
    has_slow_link: bool,
    restart_s: float | None,
) -> list[Option]:
    """`factors` are for each pipeline rank. Without `restart_s`, layers cannot be moved."""
    ranks, count, options = len(transfers_s), step.micro_batches, []
    is_even = bool(factors.max() == factors.min())
    is_healthy = is_even and not has_slow_link
    if is_healthy and state.timing is None and state.stages == state.planned_stages:
        return []

    def seconds(stages: Sequence[range], timing: Timing | None) -> float:
        times = stage_times(step, state, ranks, stages, is_even)
        if timing is None:
            schedule = make_schedule(ranks, count, len(stages) // ranks, state.is_split)
        else:
            schedule = adapted(timing, count)[0]
        return simulate(schedule, times, transfers_s, queued=True)

    def best_for(stages: Sequence[range]) -> tuple[Timing | None, float]:
        if not has_slow_link:
            return None, seconds(stages, None)
        longest, planned = (max(map(len, each)) for each in (stages, state.planned_stages))
        room = state.most_held * planned // (max(longest, 1) * len(stages) // ranks)
        timing = best_timing(
            stage_times(step, state, ranks, stages, is_even), transfers_s, count, room
        )
        return timing, adapted(timing, count)[1]

    now_s, (timing, best_s) = seconds(state.stages, state.timing), best_for(state.stages)
    if timing:
        options.append(Option(Reschedule(timing), FREE_PRICE_S, now_s - best_s))
    elif state.timing:
        options.append(Option(Reschedule(None), 0, now_s - best_s, undoes=True))

    # With one stage on each rank, a micro-batch crosses a slow link once each way.
    count_of_stages = ranks if has_slow_link else len(state.planned_stages)
    stages = (
        state.planned_stages
        if is_even and count_of_stages == len(state.planned_stages)
        else _recut(state, factors, count_of_stages)
    )
    if restart_s is not None and stages != state.stages:
        saving_s = min(now_s, best_s) - best_for(stages)[1]
        options.append(Option(MoveLayers(stages), restart_s, saving_s))
    return options


def _recut(state: PipelineState, factors: Floats, count: int) -> tuple[range, ...]:
    """As near to the ranks' speeds as their memory allows."""
    ranks = len(factors)
    for power in (1, 0.5, 0.25):
        speeds = [float(factors[stage % ranks]) ** -power for stage in range(count)]
        stages = cut_for_speeds(state.layer_costs, state.head_cost, speeds)
        if all(sum(map(len, stages[rank::ranks])) <= state.most_layers for rank in range(ranks)):
            return tuple(stages)
    return state.stages


def healthy_seconds(step: Step, factors: Floats, groups: int, share_left: float) -> float:
    """How long ranks would be busy if none were slow, and this share of them had all the work."""
    phases = step.phases
    paces = np.where(phases.work > 0, phases.paced_s / factors / np.maximum(phases.work, 1), np.inf)
    each_group = zip(paces.reshape(groups, -1), phases.work.reshape(groups, -1), strict=True)
    passes_s = max(np.sort(pace)[(len(pace) - 1) // 2] * work.mean() for pace, work in each_group)
    return float(passes_s / share_left + np.median((phases.busy_s - phases.paced_s) / factors))
