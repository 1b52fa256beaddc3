"""The results of a round of health probes: each rank's matmul rate and each link's time."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import Any

from paceline.health.links import Pair, common_ends, slow_links

SLOW_FACTOR = 1.25
"""The smallest slowdown that a probe is trusted to show, since a probe is short."""


@dataclass(frozen=True)
class ProbeResults:
    flops_per_s: list[float]  # each rank's matmul rate
    reports: list[dict[str, Any]]
    link_s: dict[Pair, float]
    """The one-way time of a payload on each link. It is empty if links were not tested."""
    seconds: float  # how long the probes took

    @classmethod
    def best_of(cls, rounds: Sequence["ProbeResults"]) -> "ProbeResults":
        """Combine rounds by keeping the best results, so that a fault must show in every round."""
        rates = [max(each) for each in zip(*(x.flops_per_s for x in rounds), strict=True)]
        link_s = {pair: min(x.link_s[pair] for x in rounds) for pair in rounds[0].link_s}
        return cls(rates, rounds[-1].reports, link_s, sum(x.seconds for x in rounds))

    @property
    def usual_flops_per_s(self) -> float:
        return median_high(self.flops_per_s)

    @property
    def factors(self) -> list[float]:
        usual = self.usual_flops_per_s
        return [usual / each for each in self.flops_per_s]

    def host(self, rank: int) -> str:
        return str(self.reports[rank]["host"])

    def slow_links(self, best: dict[Pair, float], node_size: int) -> dict[Pair, float]:
        """Return the slow links, except those of slow ranks, which merely answer late."""
        factors = self.factors
        return {
            pair: factor
            for pair, factor in slow_links(self.link_s, best, node_size).items()
            if max(factors[pair.first], factors[pair.second]) < SLOW_FACTOR
        }

    def faults(self, node_size: int) -> list[tuple[list[str], str]]:
        """Return the hosts to blame and a message for each fault."""
        found = [
            ([self.host(rank)], f"{self.name(rank)} computes {factor:.1f}x slower than its peers.")
            for rank, factor in enumerate(self.factors)
            if factor >= SLOW_FACTOR
        ]
        slow = self.slow_links({}, node_size)
        culprits = common_ends(slow)
        found += [([self.host(each)], f"{self.name(each)} has slow links.") for each in culprits]
        for (_, *ends), factor in slow.items():
            if not set(ends) & set(culprits):
                text = " to ".join(self.name(each).replace("Rank", "rank") for each in ends)
                words = f"The link from {text} is {factor:.1f}x slower than the others."
                found.append(([*map(self.host, ends)], words))
        return found

    def name(self, rank: int) -> str:
        return f"Rank {rank} on {self.host(rank)}"
