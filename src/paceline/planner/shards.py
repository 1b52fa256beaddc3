"""How a rank's weights are spread over the ranks of data parallelism."""

from typing import NamedTuple

from paceline.planner.matrices import Weights
from paceline.planner.workload import Strategy, Workload


class Shards(NamedTuple):
    weights: int
    """Before sharding."""
    trained: int
    ranks: int
    stride: int
    replicas: int


def shards_of(workload: Workload, strategy: Strategy, weights: Weights) -> list[Shards]:
    """The dense weights, and those of any routed experts, which have groups of their own."""
    layout, is_frozen = strategy.layout, bool(workload.lora.rank)
    dense = weights.dense + weights.adapters
    trained = weights.adapters if is_frozen else dense
    groups = [Shards(dense, trained, layout.shards, layout.tp, layout.dp)]
    if routed := weights.routed:
        ranks = layout.expert_shards
        replicas = layout.stage_ranks // (ranks * layout.ep)
        groups.append(Shards(routed, 0 if is_frozen else routed, ranks, layout.ep, replicas))
    return groups
