"""What each block computes again, so as to free a share of the activations at the least cost.

A norm's result costs next to nothing to make again. That of a matmul costs as many products as it
has inputs, and attention's more still. So all blocks climb one rung before any climbs the next.
"""

import math
from functools import lru_cache
from typing import Literal, NamedTuple

from paceline.planner.cost.operators import Operator, operators
from paceline.planner.workload import Slice, Workload
from paceline.spec.model.layers import LayerSpec
from paceline.spec.settings.sections import Recompute

Level = Literal["none", "norms", "feed_forward", "block"]
"""Each includes those before it."""


def share_of(recompute: Recompute | float) -> float:
    """Of the blocks' activations, to be freed."""
    named = {"none": 0.0, "selective": 0.4, "full": 1.0}
    return named[recompute] if isinstance(recompute, str) else recompute


class Rung(NamedTuple):
    level: Level
    kept_bytes: float
    repeated: tuple[Operator, ...]


class Mix(NamedTuple):
    """Of the blocks of one kind, `share` are on the upper rung and the others on the lower."""

    lower: Rung
    upper: Rung
    share: float

    def raised(self, blocks: int) -> int:
        return math.ceil(self.share * blocks - 1e-9)


@lru_cache(maxsize=16384)
def mix(workload: Workload, layer: LayerSpec, cut: Slice) -> Mix:
    rungs = _rungs(workload, layer, cut)
    wanted = (1 - share_of(cut.recompute)) * rungs[0].kept_bytes
    place = next((n for n, each in enumerate(rungs) if n and each.kept_bytes <= wanted), -1)
    lower, upper = rungs[place - 1], rungs[place]
    gap = max(lower.kept_bytes - upper.kept_bytes, 1e-9)
    return Mix(lower, upper, min((lower.kept_bytes - wanted) / gap, 1))


def block_levels(workload: Workload, cut: Slice, stages: list[range]) -> list[Level]:
    """For each layer. A stage's first blocks do most, as their turn comes when memory is free."""
    levels: list[Level] = []
    for stage in stages:
        kinds = workload.spec.layers[stage.start : stage.stop]
        for place, kind in enumerate(kinds):
            rungs = mix(workload, kind, cut)
            is_raised = kinds[:place].count(kind) < rungs.raised(kinds.count(kind))
            levels.append((rungs.upper if is_raised else rungs.lower).level)
    return levels


def _rungs(workload: Workload, layer: LayerSpec, cut: Slice) -> list[Rung]:
    steps = operators(workload, layer, cut)
    names = [each.name for each in steps]
    whole = sum(each.saved_bytes for each in steps)
    residual = workload.value_bytes * cut.residual_rows * workload.spec.hidden_size
    if workload.framework.recomputes == "blocks":
        return [Rung("none", whole, ()), Rung("block", residual, steps)]

    middle = names.index("mlp norm")
    norms = (steps[0], steps[middle])
    normed = steps[1].saved_bytes + steps[middle + 1].saved_bytes
    # The last matmul's result is not needed. In a mixture it is, for the router's gradient.
    is_tiled = "tiled mlp" in names
    end = len(steps) if layer.moe else middle + 1 if is_tiled else names.index("activation")
    before_feed_forward = sum(each.saved_bytes for each in steps[: middle + 1])
    return [
        Rung("none", whole, ()),
        Rung("norms", whole - normed, norms),
        Rung(
            "feed_forward",
            before_feed_forward - steps[1].saved_bytes,
            (steps[0], *steps[middle:end]),
        ),
        Rung("block", steps[0].saved_bytes, steps[:end]),
    ]
