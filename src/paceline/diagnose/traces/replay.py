"""Replay a job's dependency graph as it was measured, and with what-if changes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from paceline.diagnose.arrays import Floats
from paceline.diagnose.findings import Span, truncate
from paceline.diagnose.traces.collectives import Collectives
from paceline.diagnose.traces.dependencies import Activity, Tag, build
from paceline.spec.errors import UserError
from paceline.spec.units import named

_SPEED = re.compile(r"(network|host|op:.+)=(inf|\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})", re.DOTALL)
_RANKS = re.compile(r"rank=(\d{1,7}(?:,\d{1,7})*)")


@dataclass(frozen=True)
class Change:
    """A what-if change: a faster network, host or operation, or ranks that are made healthy."""

    what: str  # `network`, `host`, `rank`, or `op:` followed by a substring of operation names
    speed: float = 1
    ranks: tuple[int, ...] = ()  # the ranks to make as fast as their peers

    @classmethod
    def parse(cls, text: str) -> "Change":
        if match := _RANKS.fullmatch(text.strip()):
            return cls("rank", ranks=tuple(map(int, match[1].split(","))))
        if (match := _SPEED.fullmatch(text.strip())) and float(match[2]) > 1e-6:
            return cls(match[1], float(match[2]))
        raise UserError(
            f"--what-if {text} is not understood. Give a speed, as in network=2, host=4 or "
            "op:gemm=1.5, or ranks that are to be healthy, as in rank=3."
        )

    @property
    def flag(self) -> str:
        return f"{self.what}={','.join(map(str, self.ranks)) or format(self.speed, 'g')}"

    def __str__(self) -> str:
        if self.ranks:
            return f"{named('rank', self.ranks)} were healthy"
        thing = truncate(self.what[3:], 60) if self.what.startswith("op:") else f"the {self.what}"
        how = "took no time" if self.speed == math.inf else f"were {self.speed:g}x as fast"
        return f"{thing} {how}"


class Replay:
    def __init__(self, ranks: Sequence[Collectives]) -> None:
        self._ranks = [each.work.trace.rank for each in ranks]
        self._steps = np.array([max(len(each.work.steps), 1) for each in ranks])
        self._graph, self._tags, self._bounds = build(ranks)
        self._times = self._graph.run(self._graph.delays)
        self.measured_us, self.replayed_us = map(self._step_us, (self._graph.measured, self._times))
        # Time before the first step is left unchanged, or the steps' start would move too.
        measured, graph = self._graph.measured, self._graph
        self._is_in_steps = measured[graph.targets] > measured[self._bounds[:, 0]].max()
        first, last = self._bounds[self._times[self._bounds[:, 1]].argmax()]
        self._path = self._graph.critical_path(self._times, int(last), self._times[first])

    def step_us(self, change: Change) -> float:
        speeds = self._healthy(change.ranks) if change.ranks else self._faster(change)
        delays = self._graph.delays / np.where(self._is_in_steps, speeds[self._graph.tags], 1)
        return self._step_us(self._graph.run(delays))

    def gain(self, step_us: float) -> float:
        """Return the share of a step that is saved if it takes `step_us`."""
        return 1 - step_us / self.replayed_us if self.replayed_us else 0

    def critical_shares(self) -> dict[Tag, float]:
        """Return each tag's share of the critical path."""
        times = np.bincount(self._graph.tags[self._path], self._graph.delays[self._path])
        return {self._tags[n]: float(times[n] / times.sum()) for n in np.flatnonzero(times)}

    def critical_spans(self) -> Iterator[Span]:
        graph = self._graph
        for edge in self._path[::-1]:
            tag, end_us = self._tags[graph.tags[edge]], graph.measured[graph.targets[edge]]
            if tag.part != Activity.LATENCY and (length_us := graph.delays[edge]):
                part, rank = tag.part.name.lower(), self._ranks[tag.rank_index]
                start_ms, end_ms = (end_us - length_us) / 1e3, end_us / 1e3
                yield Span(f"Rank {rank}", start_ms, end_ms, part, tag.name or part)

    def _step_us(self, times: Floats) -> float:
        return float((np.diff(times[self._bounds])[:, 0] / self._steps).mean())

    def _faster(self, change: Change) -> Floats:
        if change.what.startswith("op:"):
            holds = [change.what[3:].lower() in tag.name.lower() for tag in self._tags]
            if not any(holds):
                raise UserError(f"--what-if: no operation's name has {change.what[3:]!r} in it.")
        else:
            part = Activity.HOST if change.what == "host" else Activity.COMMUNICATION
            holds = [tag.part == part for tag in self._tags]
        return np.where(holds, change.speed, 1.0)

    def _healthy(self, ranks: tuple[int, ...]) -> Floats:
        """Return the speed-up per tag that brings these ranks level with their median peer."""
        if not {*ranks} < {*self._ranks}:
            raise UserError(f"--what-if needs the traces of {named('rank', ranks)} and of another.")
        indices, tags, count = {*map(self._ranks.index, ranks)}, self._graph.tags, len(self._tags)
        totals, uses = np.bincount(tags, self._graph.delays, count), np.bincount(tags, None, count)
        means, peers = totals / np.maximum(uses, 1), defaultdict(list)
        for tag, mean in zip(self._tags, means.tolist(), strict=True):
            if tag.rank_index not in indices and tag.part <= Activity.COPY and mean:
                peers[tag[1:]].append(mean)
        speeds = [
            mean / median_low(peers[tag[1:]]) if tag.rank_index in indices and peers[tag[1:]] else 1
            for tag, mean in zip(self._tags, means.tolist(), strict=True)
        ]
        return np.maximum(speeds, 1.0)
