"""Cut a model into pipeline stages of about equal cost."""

import bisect
import itertools
import math
from collections.abc import Sequence


def cut_stages(
    layer_costs: Sequence[int], head_cost: int, stages: int, speeds: Sequence[float] | None = None
) -> list[range]:
    """Each stage's layers, such that the slowest stage is as quick as it can be.

    The output layer is in the last stage, which may have no other.
    """
    sums, rates = [0, *itertools.accumulate([*layer_costs, head_cost])], speeds or [1] * stages

    def reach(start: int, stage: int, limit: int) -> int:
        """Every stage has a layer, however slow it is."""
        end = bisect.bisect_right(sums, sums[start] + limit * rates[stage]) - 1
        return min(max(end, start + bool(speeds)), len(sums) - 1)

    def fits(start: int, first: int, limit: int) -> bool:
        for stage in range(first, stages):
            start = reach(start, stage, limit)
        return start == len(sums) - 1

    too_low, limit = -1, math.ceil(sums[-1] / min(rates)) + 1  # too large a range for `bisect`
    while limit - too_low > 1:
        middle = (too_low + limit) // 2
        too_low, limit = (too_low, middle) if fits(0, 0, middle) else (middle, limit)
    starts = [0]
    for stage in range(stages - 1):
        # Of the cuts that keep to the limit, take the nearest to a fair share of what is left.
        start, later = starts[-1], stages - 1 - stage
        fair = sums[start] + (sums[-1] - sums[start]) * rates[stage] / sum(rates[stage:])
        ends = range(start + 1, min(reach(start, stage, limit), len(sums) - 1 - later) + 1)
        cuts = ((abs(sums[end] - fair), end) for end in ends if fits(end, stage + 1, limit))
        starts.append(min(cuts)[1])
    return list(map(range, starts, [*starts[1:], len(layer_costs)]))
