"""What a round of probes has found."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import Any

from paceline.health.links import Pair, common_ends, slow_links

SLOW_FACTOR = 1.25
"""A probe is short, so it is believed only from this factor."""


@dataclass(frozen=True)
class Findings:
    flops_per_s: list[float]
    """Of each rank's matmuls."""
    reports: list[dict[str, Any]]
    link_s: dict[Pair, float]
    """For a payload to go one way. It is empty if the links were not tested."""
    seconds: float
    """That the probes took."""

    @classmethod
    def best_of(cls, rounds: Sequence["Findings"]) -> "Findings":
        """A fault must show in every round."""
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
        """A rank that is short of time answers late, which is no fault of its links."""
        factors = self.factors
        return {
            pair: factor
            for pair, factor in slow_links(self.link_s, best, node_size).items()
            if max(factors[pair.first], factors[pair.second]) < SLOW_FACTOR
        }

    def faults(self, node_size: int) -> list[tuple[list[str], str]]:
        """Each in words, with the hosts to blame."""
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
