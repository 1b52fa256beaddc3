"""Split a model's layers into pipeline stages for ranks of different speeds."""

from collections.abc import Sequence

import numpy as np


def split_layers_by_speed(
    layer_costs: Sequence[int], head_cost: int, speeds: Sequence[float]
) -> list[range]:
    """Minimize the slowest stage's time, and then make the other stages as even as possible.

    A greedy split is not optimal for different speeds, so this is dynamic programming over stages.
    """
    sums = np.cumsum([0, *layer_costs, head_cost], dtype=float)
    places = np.arange(len(sums))
    costs = np.where(places[:, None] < places, sums - sums[:, None], np.inf)  # by start and end
    nothing_yet = np.where(places == 0, 0, np.inf)

    slowest = nothing_yet
    for speed in speeds:
        slowest = np.maximum(slowest[:, None], costs / speed).min(0)
    squares, best_starts = nothing_yet, []
    for speed in speeds:
        options = squares[:, None] + np.where(
            costs / speed <= slowest[-1], costs**2 / speed, np.inf
        )
        squares = options.min(0)
        best_starts.append(options.argmin(0))
    ends = [len(sums) - 1]
    for starts in reversed(best_starts):
        ends.insert(0, int(starts[ends[0]]))
    return list(map(range, ends, [*ends[1:-1], len(layer_costs)]))
