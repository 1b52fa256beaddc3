"""Monitor a run's steps and probes, and track what is slow now and why."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.health.detector import Detector, Slowdown
from paceline.health.options import StepTimes
from paceline.health.phases import Cause, Phases, cause_of
from paceline.health.probes import (
    SLOW_FACTOR,
    SLOW_LINK_FACTOR,
    Pair,
    ProbeResults,
    common_ends,
    crosses_nodes,
)
from paceline.spec.cluster.layout import Layout

EventLogger = Callable[[str, str | None, dict[str, Any]], None]
"""Logs an event, given its name, an optional message, and its fields."""

_CAUSES = {"compute": "in computing", "data": "in reading its data", "gc": "in collecting garbage"}
# Step time varies with the batch, so a rank's own past is a noisier baseline than its peers.
_MIN_AGAINST_PAST = 1.2
_COSTLY_TRANSFER_SHARE, _MIN_COSTLY_TRANSFER_S = 0.2, 2e-3
_PROBING_SHARE = 0.01  # of the time is spent on probes, while a link or a stage is slow


class HealthMonitor:
    def __init__(self, layout: Layout, node_size: int, report: EventLogger) -> None:
        self.layout, self.node_size, self._report = layout, node_size, report
        self.detector = Detector(
            layout.devices, groups=layout.pp, least_for_group=_MIN_AGAINST_PAST
        )
        self.slow_links: dict[Pair, float] = {}
        self.link_s: dict[Pair, float] = {}
        self.findings: ProbeResults | None = None
        self.usual_overhead_s = 0.0
        """The least `overhead_s` of a step since the first probe, while no link seemed slow."""
        self.late_steps = 0
        """How many steps the detection took, if the latest step revealed a slowdown."""
        self.wants_links = layout.pp > 1 or layout.devices > node_size
        self._waiting = Detector(least_for_group=_MIN_AGAINST_PAST)
        self._stalling = Detector(least_for_group=_MIN_AGAINST_PAST)
        self._recent: deque[StepTimes] = deque(maxlen=3)
        self._unreported: list[Slowdown] = []
        self._named: dict[tuple[int, ...], int] = {}
        """For the ranks of each slowdown, the one rank that its events name."""
        self._best_link_s: dict[Pair, float] = {}
        self._probed_slow = np.zeros(layout.pp, bool)
        """Which stages are slow as a whole, as confirmed by a probe."""
        self._number, self._until_probes_s = 0, 0.0

    @property
    def wants_probes(self) -> bool:
        return bool(self._recent) and (self.wants_links or bool(self._unreported))

    def observe(self, number: int, step: StepTimes) -> None:
        self._number, phases = number, step.phases
        self._recent.append(step)
        for each in self.detector.observe(number, phases.paced_s, phases.work):
            if each.last_step is None:
                self._unreported.append(each)
            else:
                self._report_end(each)
        self.late_steps = max((number - each.first_step for each in self._unreported), default=0)
        if self.layout.devices == 1:
            return
        self._follow_shared_stalls(phases)
        # A slow link shows as waiting that no slow rank accounts for.
        changes = self._waiting.observe(number, step.seconds, step.seconds - step.overhead_s)
        self._until_probes_s -= step.seconds
        is_due = bool(self.slow_links or self._probed_slow.any()) and self._until_probes_s < 0
        self.wants_links |= bool(changes) or is_due
        if not self.slow_links and self._waiting.factors[0] == 1 and self.findings:
            self.usual_overhead_s = min(step.overhead_s, self.usual_overhead_s or np.inf)

    def take(self, findings: ProbeResults) -> None:
        if self.layout.pp > 1:
            self._judge_stages(findings)
        self.findings, self._until_probes_s = findings, findings.seconds / _PROBING_SHARE
        for each in self._unreported:
            self._report_start(each, findings)
        self._unreported = []
        if findings.link_s:
            self._judge_links(findings)
        self.wants_links = False

    def culprit(self) -> int | None:
        """Return the rank whose node does the most harm, if replacing that node would help."""
        factors = self.detector.factors
        if factors.max() > factors.min():
            rank = int(factors.argmax())
            is_probed = self.findings is not None and self.findings.factors[rank] >= SLOW_FACTOR
            return rank if is_probed or self.layout.ep == 1 else None  # its experts may be busy
        # A link that is as slow as all the others is no node's fault.
        faulty = {pair: x for pair, x in self.slow_links.items() if x >= SLOW_LINK_FACTOR}
        across = {pair: x for pair, x in faulty.items() if crosses_nodes(pair, self.node_size)}
        if not faulty:
            return None
        worst = max(across or faulty, key=faulty.__getitem__)
        return next(iter(common_ends(faulty)), max(worst[1:]))

    def evidence(self) -> dict[str, Any]:
        factors = self.detector.factors
        worst = np.argsort(-factors)[: min(int((factors > 1).sum()), 16)].tolist()
        return {
            "slow_ranks": [{"rank": rank, "factor": round(factors[rank], 3)} for rank in worst],
            "slow_links": sorted({pair[1:] for pair in self.slow_links})[:16],
        }

    def _follow_shared_stalls(self, phases: Phases) -> None:
        """Detect stalls of all ranks at once, as from a slow file system, which no peer shows."""
        data_s, gc_s, busy_s = (np.median(x) for x in (phases.data_s, phases.gc_s, phases.busy_s))
        for each in self._stalling.observe(self._number, busy_s, busy_s - data_s - gc_s):
            slowdown = replace(each, ranks=tuple(range(self.layout.devices)))
            if each.last_step is None:
                self._report_job(slowdown, "data" if data_s > gc_s else "gc", {})
            else:
                self._report_end(slowdown)

    def _report_job(self, slowdown: Slowdown, cause: Cause, more: dict[str, Any]) -> None:
        facts, since = self._described(slowdown, cause)
        self._report("slow_job", f"All ranks are {since}", facts | more)

    def _described(self, slowdown: Slowdown, cause: Cause) -> tuple[dict[str, Any], str]:
        factor, first = slowdown.factor, slowdown.first_step
        when = {"step": self._number, "first_step": first}
        facts = when | {"factor": round(factor, 3), "cause": cause}
        return facts, f"{factor:.1f}x slow {_CAUSES[cause]}, since step {first:,}."

    def _is_whole_job(self, slowdown: Slowdown) -> bool:
        return len(slowdown.ranks) == self.layout.devices > 1

    def _report_start(self, slowdown: Slowdown, findings: ProbeResults) -> None:
        factor, probed = slowdown.factor, findings.factors
        rank = max(slowdown.ranks, key=probed.__getitem__)
        cause = cause_of(slowdown.ranks, [each.phases for each in self._recent], factor)
        if self._is_whole_job(slowdown):
            return self._report_job(slowdown, cause, {"node": findings.reports[rank]})
        self._named[slowdown.ranks] = rank
        facts, since = self._described(slowdown, cause)
        facts |= {"node": findings.reports[rank]}
        facts |= {"rank": rank, "ranks": len(slowdown.ranks), "host": findings.host(rank)}
        facts |= {"probe_factor": round(probed[rank], 3)}
        others = ", with the rest of its stage," * (len(slowdown.ranks) > 1)
        agrees = f" A probe finds it {probed[rank]:.1f}x slow." * (probed[rank] >= SLOW_FACTOR)
        return self._report("slow_rank", f"{findings.name(rank)}{others} is {since}{agrees}", facts)

    def _report_end(self, slowdown: Slowdown) -> None:
        facts = {"step": self._number, "first_step": slowdown.first_step}
        facts |= {"last_step": slowdown.last_step or 0}
        if self._is_whole_job(slowdown):
            self._report("job_recovered", "The job is back to its pace.", facts)
        else:
            rank = self._named.pop(slowdown.ranks, slowdown.ranks[0])
            facts |= {"rank": rank, "ranks": len(slowdown.ranks)}
            self._report("rank_recovered", f"Rank {rank} is back to its pace.", facts)

    def _judge_stages(self, findings: ProbeResults) -> None:
        """Correct a stage's baseline, which is wrong if it was always slow or its layers moved."""
        probed = np.reshape(findings.factors, (self.layout.pp, -1)).min(1)
        found = self.detector.factors.reshape(self.layout.pp, -1).min(1)
        is_slow = probed >= SLOW_FACTOR
        if self.findings is None:
            self.detector.revise_past(np.where(is_slow, probed, 1).tolist())
        self.detector.revise_past(np.where(self._probed_slow & ~is_slow, 1 / found, 1).tolist())
        self._probed_slow = is_slow & ((found > 1) | (self.findings is None))

    def _judge_links(self, findings: ProbeResults) -> None:
        slow, step = findings.slow_links(self._best_link_s, self.node_size), self._recent[-1]
        stage_s = float(step.phases.passes_s.max()) / step.micro_batches
        costly_s = max(_COSTLY_TRANSFER_SHARE * stage_s, _MIN_COSTLY_TRANSFER_S)
        for pair, taken in findings.link_s.items():
            self._best_link_s[pair] = min(taken, self._best_link_s.get(pair, taken))
            # The only link of a pipeline has no peer, and may never have been faster.
            if pair.kind == "pipeline" and crosses_nodes(pair, self.node_size) and taken > costly_s:
                slow.setdefault(pair, taken / self._best_link_s[pair])
        before, self.slow_links, self.link_s = self.slow_links, slow, findings.link_s
        was, now = ({frozenset(pair[1:]): pair for pair in each} for each in (before, slow))
        for pair in (each for ends, each in (was | now).items() if (ends in was) != (ends in now)):
            self._report_link(pair, findings)

    def _report_link(self, pair: Pair, findings: ProbeResults) -> None:
        ranks, taken = pair[1:], findings.link_s[pair]
        facts: dict[str, Any] = {"step": self._number, "ranks": ranks, "kind": pair.kind}
        facts |= {"hosts": [*map(findings.host, ranks)], "transfer_s": taken}
        link = "The link from " + " to ".join(f"rank {n} on {findings.host(n)}" for n in ranks)
        if pair not in self.slow_links:
            return self._report("link_recovered", f"{link} is back to its pace.", facts)
        facts |= {"cause": "link", "factor": round(self.slow_links[pair], 3)}
        facts |= {"nodes": [findings.reports[rank] for rank in ranks]}
        words = f"{link} is slow: a probe takes {taken * 1e3:,.0f} ms."
        return self._report("slow_link", words, facts)
