"""Health probes: which links to test in a constant number of rounds, and what the results show.

As in Greyhound (USENIX ATC 2025), a ring is tested by pairs of neighbours, half of them at once.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high, median_low
from typing import Any, Literal, NamedTuple

Kind = Literal["node", "network", "pipeline"]

SLOW_LINK_FACTOR = 2.0
_MIN_EXCESS_S = 2e-3  # below this, it is the operating system's jitter

SLOW_FACTOR = 1.25
"""The smallest slowdown that a probe is trusted to show, since a probe is short."""


class Pair(NamedTuple):
    kind: Kind
    first: int
    second: int


def rounds(ranks: int, node_size: int, stages: int = 1) -> list[list[Pair]]:
    """Return at most nine rounds of pairs. In each round a rank has at most one partner."""
    # Rings by size and stride. A ring that is also the pipeline's is tested once, as that.
    rings: dict[tuple[int, int], Kind] = {(node_size, 1): "node"}
    rings |= {(ranks // node_size, node_size): "network"}
    rings |= {(stages, ranks // stages): "pipeline"}
    found: dict[tuple[Kind, int], list[Pair]] = defaultdict(list)
    for (size, stride), kind in rings.items():
        for rank in range(ranks):
            place = rank // stride % size
            if place < size - 1:
                found[kind, place % 2].append(Pair(kind, rank, rank + stride))
            elif size > 2:  # an odd ring's last link has a neighbour in both rounds
                found[kind, 1 + size % 2].append(Pair(kind, rank, rank - place * stride))
    return list(found.values())


def slow_links(
    seconds: Mapping[Pair, float], best: Mapping[Pair, float], node_size: int
) -> dict[Pair, float]:
    """Return each slow link's factor, against links of its kind or its own `best` time."""

    def family(pair: Pair) -> tuple[Kind, bool]:
        return pair.kind, crosses_nodes(pair, node_size)

    families = defaultdict(list)
    for pair, taken in seconds.items():
        families[family(pair)].append(taken)
    # A bad node spoils two links of a ring, which may be most of a small one.
    usual = {key: median_low(x) if len(x) > 4 else min(x) for key, x in families.items()}
    expected = {pair: min(usual[family(pair)], best.get(pair, x)) for pair, x in seconds.items()}
    return {
        pair: taken / expected[pair]
        for pair, taken in seconds.items()
        if taken > max(SLOW_LINK_FACTOR * expected[pair], expected[pair] + _MIN_EXCESS_S)
    }


def crosses_nodes(pair: Pair, node_size: int) -> bool:
    return pair.first // node_size != pair.second // node_size


def common_ends(slow: Mapping[Pair, float]) -> list[int]:
    """Return the ranks with two or more slow links, greedily by links explained (as deTector)."""
    links, culprits = {frozenset(pair[1:]) for pair in slow}, []
    while ends := Counter(rank for link in links for rank in link).most_common():
        rank, count = min(ends, key=lambda each: (-each[1], each[0]))
        if count < 2:
            break
        culprits.append(rank)
        links = {link for link in links if rank not in link}
    return culprits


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
