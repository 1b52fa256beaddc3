"""Assign a step's examples to ranks and micro-batches, so that all ranks finish together."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def partition(
    costs: Sequence[float],
    sizes: Sequence[int],
    ranks: int,
    token_budget: int,
    speeds: Sequence[float] | None = None,
) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as indices into `costs` and `sizes`.

    Every rank gets the same number of micro-batches, since collectives would hang otherwise; some
    may be empty. A micro-batch exceeds the budget only if a single example does. Each rank's
    costliest micro-batch comes first, so that they line up. With `speeds`, each rank's work is in
    proportion to its speed.
    """
    by_cost = sorted(range(len(costs)), key=lambda i: -costs[i])
    assignments = _balance(by_cost, costs, speeds or [1.0] * ranks)
    count = max(len(_pack(assignment, sizes, token_budget, 1)) for assignment in assignments)
    partitioned = []
    for assignment in assignments:
        packed = _pack(assignment, sizes, token_budget, count)
        if len(packed) > count:  # more room can, rarely, make greedy packing worse
            packed = _pack(assignment, sizes, token_budget, 1)
            packed += [[] for _ in range(count - len(packed))]
        partitioned.append(sorted(packed, key=lambda batch: -sum(costs[i] for i in batch)))
    return partitioned


def shares_for(examples: int, speeds: NDArray[np.float64]) -> NDArray[np.float64]:
    """How many examples `partition` gives each rank, if they all cost the same."""
    assignments: NDArray[np.float64] = np.floor(examples * speeds / speeds.sum())
    more = np.arange(1, np.ceil(speeds.max() / speeds.min()) + 1)[:, None]
    soonest = np.argsort((assignments + more) / speeds, None)[: examples - int(assignments.sum())]
    assignments += np.bincount(soonest % len(speeds), minlength=len(speeds))
    for idle in np.flatnonzero(assignments == 0) if examples >= len(assignments) else ():
        assignments[[assignments.argmax(), idle]] += (-1, 1)
    return assignments


def _balance(
    costliest_first: list[int], costs: Sequence[float], speeds: Sequence[float]
) -> list[list[int]]:
    """Give each example to the rank that would end soonest: within 4/3 of the best (Graham, 1969).

    Ranks are queued by when they would end with one more mean example, which keeps one queue.
    """
    assignments: list[list[int]] = [[] for _ in speeds]
    mean = sum(costs) / max(len(costs), 1)
    ends = sorted((mean / speed, rank) for rank, speed in enumerate(speeds))
    for index in costliest_first:
        end, rank = ends[0]
        assignments[rank].append(index)
        heapq.heapreplace(ends, (end + costs[index] / speeds[rank], rank))
    # However slow a rank is, it needs something to do, or its recovery would never show.
    for assignment in assignments if len(costs) >= len(assignments) else ():
        if not assignment:
            assignment.append(max(assignments, key=len).pop())
    return assignments


def _pack(
    assignment: list[int], sizes: Sequence[int], budget: int, at_least: int
) -> list[list[int]]:
    """Put each example in the emptiest micro-batch, or in a new one if it does not fit there."""
    fewest = -(-sum(min(sizes[index], budget) for index in assignment) // budget)
    batches: list[list[int]] = [[] for _ in range(max(fewest, at_least))]
    loads = [(0, number) for number in range(len(batches))]
    for index in sorted(assignment, key=lambda i: -sizes[i]):
        load, number = loads[0]
        if load and load + sizes[index] > budget:
            heapq.heappush(loads, (sizes[index], len(batches)))
            batches.append([index])
        else:
            heapq.heapreplace(loads, (load + sizes[index], number))
            batches[number].append(index)
    return batches
