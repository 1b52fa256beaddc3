"""Choose the response to a slowdown, and afterwards report what it gained."""

import dataclasses
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.health import options, policy
from paceline.health.monitor import EventLogger, HealthMonitor
from paceline.health.options import PipelineState, StepTimes
from paceline.health.policy import ExcludeNode, MoveLayers, Option, Rebalance, Reschedule, Response
from paceline.health.probes import SLOW_FACTOR
from paceline.spec.cluster.layout import Layout
from paceline.spec.units import named

DECISIONS = ("rebalanced", "rescheduled", "layers_moved", "node_left_out")

_STEPS_TO_MEASURE = 5
_MAX_NEEDED_SHARE = 0.85  # of its peers' rate always lets a node return: probes are noisy
_STEPS_BETWEEN_TRIALS = (50, 400)  # of an even split: the first interval, and the longest


class Prices(NamedTuple):
    """What each costly response takes, in seconds, or None if it is not possible."""

    moving_layers: float | None
    leaving_out: float | None


class Responder:
    def __init__(
        self,
        watch: HealthMonitor,
        report: EventLogger,
        pipeline: PipelineState | None,
        prices: Callable[[], Prices],
        share_left: Callable[[], float | None],
        unmeasured: dict[str, Any] | None,
    ) -> None:
        """`share_left` gives the share of devices left without one node, if the job can go on.

        `unmeasured` is the event of an earlier job's decision, whose gain is not yet measured.
        """
        self._watch, self._report, self._pipeline = watch, report, pipeline
        self._prices, self._share_left, self._unmeasured = prices, share_left, unmeasured
        self._policy = policy.Policy()
        self._speeds: tuple[float, ...] = ()
        """The speeds by which the batch is split, or none for an even split."""
        self._paces: deque[float] = deque(maxlen=_STEPS_TO_MEASURE)
        """The seconds per FLOP of the latest steps since the last decision."""
        # Only an even split can show a full recovery, so it is tried from time to time.
        self._uneven_steps, self._trial_after, self._is_trying = 0, _STEPS_BETWEEN_TRIALS[0], False

    def respond(self, number: int, step: StepTimes) -> Response | None:
        self._paces.append(step.seconds / float(step.phases.work.sum()))
        if len(self._paces) == _STEPS_TO_MEASURE:
            self.measure(number)
        elif self._is_trying:  # the detector has yet to size the slowdown anew
            return None
        self._uneven_steps = self._uneven_steps + 1 if self._speeds else 0
        self._is_trying = self._uneven_steps > self._trial_after
        if self._is_trying:
            self._trial_after = min(2 * self._trial_after, _STEPS_BETWEEN_TRIALS[1])
        elif self._watch.detector.factors.max() == 1:
            self._trial_after = _STEPS_BETWEEN_TRIALS[0]
        decision = self._policy.decide(step.seconds, self._options(step), self._watch.late_steps)
        if decision is None:
            return None
        self.measure(number)
        response = decision.option.response
        name, words, facts = self._adopt(response)
        gain = round(decision.expected_gain, 3)
        facts = {"step": number, **facts, "evidence": self._watch.evidence(), "expected_gain": gain}
        facts |= {"lost_s": decision.lost_s, "price_s": decision.option.price_s}
        facts |= {"seconds_per_flop": statistics.median([*self._paces][-3:])}
        self._report(name, words and f"{words}, for an expected gain of {gain:.2f}x.", facts)
        self._unmeasured = facts | {"event": name}
        self._paces.clear()
        return response

    def moved_to(self, stages: tuple[range, ...]) -> None:
        """Record the current stages. New ones reset the batch split and the schedule."""
        assert self._pipeline is not None
        if stages != self._pipeline.stages:
            self._pipeline = dataclasses.replace(self._pipeline, stages=stages, timing=None)
            self._speeds = ()

    def measure(self, number: int) -> None:
        """Report the last decision's measured gain, from the steps since."""
        if self._unmeasured and self._paces:
            event, self._unmeasured = self._unmeasured, None
            gain = event["seconds_per_flop"] / statistics.median(self._paces)
            facts = {"step": number, "decision": event["event"], "decision_step": event["step"]}
            facts |= {"expected_gain": event["expected_gain"], "measured_gain": round(gain, 3)}
            self._report("gain_measured", None, facts | {"steps": len(self._paces)})

    def _options(self, step: StepTimes) -> list[Option]:
        """Return the possible responses, the cheapest first."""
        layout, factors = self._watch.layout, self._watch.detector.factors
        found = options.rebalancing(step, layout, factors, self._speeds or None, self._is_trying)
        return [*found, *self._reshaping(step), *self._leaving_out(step)]

    def _reshaping(self, step: StepTimes) -> list[Option]:
        if self._pipeline is None:
            return []
        watch, layout = self._watch, self._watch.layout
        # Rebalancing the batch makes up for one slow rank of a stage, but not for all of them.
        by_stage = watch.detector.factors.reshape(layout.pp, layout.data_ranks, -1).max(2).min(1)
        has_slow_link = any(pair.kind == "pipeline" for pair in watch.slow_links)
        transfers_s = options.transfers(watch.link_s, layout)
        price_s = self._prices().moving_layers
        return options.reshaping(
            step, self._pipeline, transfers_s, by_stage, has_slow_link, price_s
        )

    def _leaving_out(self, step: StepTimes) -> list[Option]:
        watch, stages = self._watch, self._watch.layout.pp
        if (rank := watch.culprit()) is None:
            return []
        if not ((price_s := self._prices().leaving_out) and (share := self._share_left())):
            return []
        overhead_s = watch.usual_overhead_s if watch.slow_links else step.overhead_s
        bubble_s = float(step.phases.passes_s.min()) * (stages - 1) / step.micro_batches
        busy_s = options.healthy_seconds(step, watch.detector.factors, stages, share)
        saving_s = step.seconds - (busy_s + max(overhead_s, bubble_s))
        probed, rate = watch.findings, 0.0
        if probed and probed.factors[rank] >= SLOW_FACTOR:
            # At `share` of its peers' rate, the job is as fast with this node as without it.
            rate = min(share, _MAX_NEEDED_SHARE) * probed.usual_flops_per_s
        return [Option(ExcludeNode(rank // watch.node_size, rate), price_s, saving_s)]

    def _adopt(self, response: Response) -> tuple[str, str | None, dict[str, Any]]:
        """Record a response as taken, and return its event's name, message and fields."""
        pipeline = self._pipeline
        match response:
            case Rebalance(speeds):
                words = _rebalancing_message(speeds, self._watch.layout)
                is_news, self._speeds = not (speeds and self._speeds), speeds or ()
                ranks = self._watch.layout.data_ranks
                even = [1 / ranks] * ranks
                shares = [round(x / sum(speeds), 6) for x in speeds] if speeds else even
                return "rebalanced", words if is_news else None, {"shares": shares}
            case Reschedule(timing) if pipeline:
                self._pipeline = dataclasses.replace(pipeline, timing=timing)
                how = "further ahead" if timing else "as planned again"
                words = f"Running the pipeline {how}"
                return "rescheduled", words, {"most_held": timing and timing.most_held}
            case MoveLayers(stages):
                layers = [len(each) for each in stages]
                return "layers_moved", f"Giving the stages {layers} layers", {"layers": layers}
        assert isinstance(response, ExcludeNode) and self._watch.findings
        host = self._watch.findings.host(response.node * self._watch.node_size)
        return "node_left_out", f"Going on without {host}", {"node": response.node, "host": host}


def _rebalancing_message(speeds: tuple[float, ...] | None, layout: Layout) -> str:
    if not speeds:
        return "Splitting the batch evenly again"
    slow = [rank for rank, speed in enumerate(speeds) if speed < max(speeds)]
    noun = "rank" if layout.data_ranks == layout.devices else "data-parallel rank"
    return f"Giving {named(noun, slow)} fewer tokens"
