"""Choose each block's activation checkpointing, to free a share of the memory at the least cost.

A norm is almost free to recompute. A matmul's output costs as many products as it has inputs, and
attention's more still. So all blocks move up one level before any moves to the next.
"""

import math
from functools import lru_cache
from typing import Literal, NamedTuple

from paceline.planner.cost.operators import Operator, operators
from paceline.planner.workload import RankWork, Workload
from paceline.spec.model.layers import LayerSpec
from paceline.spec.settings.sections import Recompute

Level = Literal["none", "norms", "feed_forward", "block"]
"""What a block recomputes. Each level includes those before it."""


def share_of(recompute: Recompute | float) -> float:
    """The share of the blocks' activations that this setting frees."""
    named = {"none": 0.0, "selective": 0.4, "full": 1.0}
    return named[recompute] if isinstance(recompute, str) else recompute


class LevelCost(NamedTuple):
    level: Level
    kept_bytes: float
    repeated: tuple[Operator, ...]


class Mix(NamedTuple):
    """For blocks of one kind: `share` of them use the `upper` level, and the rest the `lower`."""

    lower: LevelCost
    upper: LevelCost
    share: float

    def raised(self, blocks: int) -> int:
        return math.ceil(self.share * blocks - 1e-9)


@lru_cache(maxsize=16384)
def mix(workload: Workload, layer: LayerSpec, work: RankWork) -> Mix:
    options = _level_costs(workload, layer, work)
    wanted = (1 - share_of(work.recompute)) * options[0].kept_bytes
    place = next((n for n, each in enumerate(options) if n and each.kept_bytes <= wanted), -1)
    lower, upper = options[place - 1], options[place]
    gap = max(lower.kept_bytes - upper.kept_bytes, 1e-9)
    return Mix(lower, upper, min((lower.kept_bytes - wanted) / gap, 1))


def block_levels(workload: Workload, work: RankWork, stages: list[range]) -> list[Level]:
    """Each layer's level. A stage's first blocks recompute most, as memory is free by then."""
    levels: list[Level] = []
    for stage in stages:
        kinds = workload.spec.layers[stage.start : stage.stop]
        for place, kind in enumerate(kinds):
            options = mix(workload, kind, work)
            is_raised = kinds[:place].count(kind) < options.raised(kinds.count(kind))
            levels.append((options.upper if is_raised else options.lower).level)
    return levels


def _level_costs(workload: Workload, layer: LayerSpec, work: RankWork) -> list[LevelCost]:
    steps = operators(workload, layer, work)
    names = [each.name for each in steps]
    whole = sum(each.saved_bytes for each in steps)
    residual = workload.value_bytes * work.residual_rows * workload.spec.hidden_size
    if workload.framework.recomputes == "blocks":
        return [LevelCost("none", whole, ()), LevelCost("block", residual, steps)]

    middle = names.index("mlp norm")
    norms = (steps[0], steps[middle])
    normed = steps[1].saved_bytes + steps[middle + 1].saved_bytes
    # The last matmul's result is not needed. In a mixture it is, for the router's gradient.
    is_tiled = "tiled mlp" in names
    last = names.index("mlp post norm") if layer.post_norms[1] else len(steps)
    end = last if layer.moe else middle + 1 if is_tiled else names.index("activation")
    after = sum(each.saved_bytes for each in steps[last:])  # which is never recomputed
    before_feed_forward = sum(each.saved_bytes for each in steps[: middle + 1])
    feed_forward = (steps[0], *steps[middle:end])
    return [
        LevelCost("none", whole, ()),
        LevelCost("norms", whole - normed, norms),
        LevelCost("feed_forward", before_feed_forward - steps[1].saved_bytes + after, feed_forward),
        LevelCost("block", steps[0].saved_bytes + after, steps[:end]),
    ]
