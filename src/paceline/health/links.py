"""Plan a test of a job's links in a constant number of rounds, and find the slow ones.

As in Greyhound (USENIX ATC 2025), a ring is tested by pairs of neighbours, half of them at once.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import median_low
from typing import Literal, NamedTuple

Kind = Literal["node", "network", "pipeline"]

SLOW_LINK_FACTOR = 2.0
_MIN_EXCESS_S = 2e-3  # below this, it is the operating system's jitter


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
    usual = {
        key: median_low(each) if len(each) > 4 else min(each) for key, each in families.items()
    }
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
