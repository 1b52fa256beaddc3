"""Keep the pace: watch the steps on rank 0, probe on all ranks, and hand out the responses."""

import dataclasses
import time
from functools import cache
from typing import Any

from paceline.health.options import PipelineState, Step
from paceline.health.policy import Response
from paceline.health.responder import DECISIONS, Prices, Responder
from paceline.health.watch import Watch
from paceline.measure.checkup import check_up
from paceline.planner.cost.memory import GIB, saved_activations
from paceline.planner.cost.placement import layer_costs
from paceline.planner.search import HEADROOM
from paceline.planner.sizing import has_room
from paceline.planner.workload import Slice
from paceline.runtime.world import World
from paceline.spec.settings.run_file import PLANNED, override, values_of
from paceline.spec.settings.sections import RunSettings
from paceline.train.job import Job
from paceline.train.reporting import Reporter

_SECONDS_BETWEEN_SPARE_COUNTS = 5.0


@dataclasses.dataclass(frozen=True)
class Probe:
    """An order to time every rank's device, and perhaps the links between them."""

    tests_links: bool


Order = Probe | Response | None


class Pacer:
    def __init__(self, job: Job, world: World, reporter: Reporter) -> None:
        self._job, self._world, self._reporter = job, world, reporter
        self.restart_s = 0.0
        """To save, build the model anew and load it, as far as that is known."""
        self._watch = Watch(job.layout, world.node_size, reporter.event)
        self._responder = None
        if job.settings.health.respond and world.rank == 0:
            pipeline = _pipeline_state(job) if job.layout.pp > 1 else None
            self._responder = Responder(
                *(self._watch, reporter.event, pipeline, self._prices, self._share_left),
                _unmeasured(job),
            )
        self._fits_on = cache(self._plans_for)
        self._spares, self._counted = 0, float("-inf")
        self._activation_bytes = 0

    def order(self, number: int, step: Step, is_last: bool) -> Order:
        """What all ranks are to do after this step. Only rank 0 knows."""
        if self._world.rank:
            return None
        watch = self._watch
        if not step.is_disturbed:
            watch.observe(number, step)
        self._reporter.phases(number, step.phases, watch.detector.factors)
        if is_last:
            return None
        return Probe(watch.wants_links) if watch.wants_probes else self._respond(number, step)

    def probe(self, order: Probe, number: int, step: Step, rows: int) -> Response | None:
        """Probe on all ranks, and respond. `rows` are the tokens of the longest micro-batch."""
        workload, layout = self._job.costs.workload, self._job.layout
        # Always the same, so that a link can be held against its own past.
        self._activation_bytes = self._activation_bytes or max(
            self._world.gather(
                rows // layout.token_ranks * workload.shape.hidden_size * workload.value_bytes
            )
        )
        payloads = {"pipeline": self._activation_bytes} if order.tests_links else None
        findings = check_up(self._world, payloads, layout.pp)  # type: ignore[arg-type]
        if self._world.rank == 0:
            self._watch.take(findings)
        return self._world.first(lambda: self._respond(number, step))

    def moved_to(self, stages: list[range]) -> None:
        if self._responder:
            self._responder.moved_to(tuple(stages))

    def close(self, number: int) -> None:
        if self._responder:
            self._responder.measure(number)

    def _respond(self, number: int, step: Step) -> Response | None:
        if self._responder is None or step.is_disturbed:
            return None
        return self._responder.respond(number, step)

    def _prices(self) -> Prices:
        settings = self._job.settings
        if settings.checkpoint.every == 0:
            return Prices(None, None)
        # The others wait for the node to fall silent, and then for any latecomer.
        meeting_s = 1.5 * settings.recovery.node_timeout_s
        return Prices(
            self.restart_s, self.restart_s + meeting_s if settings.parallel.nodes else None
        )

    def _share_left(self) -> float | None:
        """Of the nodes, if one were left out; None if the job could not go on without it."""
        nodes = self._world.size // self._world.node_size
        if time.monotonic() - self._counted > _SECONDS_BETWEEN_SPARE_COUNTS:
            counts = self._job.folder.events("spares")
            self._spares, self._counted = counts[-1]["nodes"] if counts else 0, time.monotonic()
        if self._spares:
            return 1.0
        is_allowed = nodes > self._job.settings.parallel.node_range[0]
        return 1 - 1 / nodes if is_allowed and self._fits_on(nodes - 1) else None

    def _plans_for(self, nodes: int) -> bool:
        defaults = values_of(RunSettings())
        free = override(self._job.settings, {name: defaults[name] for name in PLANNED})
        return has_room(self._job.costs, nodes * self._world.node_size, free)


def _pipeline_state(job: Job) -> PipelineState:
    """With how many micro-batches in flight, and how many layers, a rank has memory for."""
    workload, layout, plan, stages = job.costs.workload, job.layout, job.plan, tuple(job.stages)
    memory_gib = HEADROOM * job.costs.cluster.device.memory_gib
    needed_gib = sum(plan.memory_parts_gib.values()) - plan.memory_parts_gib["cache"]
    tokens = min(plan.micro_batch_tokens, workload.examples.tokens / layout.data_ranks)
    cut = Slice(max(tokens, workload.examples.longest), layout.tp, layout.cp, layout.ep)
    each_gib = saved_activations(workload, cut, is_split=True) / len(stages) / GIB
    is_split = plan.schedule == "zero_bubble"
    room_gib = memory_gib - needed_gib + plan.memory_parts_gib["activations"]
    layers = max(sum(map(len, stages[rank :: layout.pp])) for rank in range(layout.pp))
    return PipelineState(
        *(stages, stages, is_split, None, *layer_costs(workload)),
        most_held=max(int(room_gib / each_gib), 1),
        most_layers=max(int(layers * memory_gib / needed_gib), layers),
    )


def _unmeasured(job: Job) -> dict[str, Any] | None:
    """The decision that ended the last set of workers, if its gain is still to be measured."""
    events = job.folder.events(*DECISIONS, "gain_measured")
    return events[-1] if events and events[-1]["event"] == "node_left_out" else None
