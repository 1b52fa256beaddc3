"""How fast the collectives ran, and who kept the others waiting in them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paceline.diagnose.arrays import Floats
from paceline.diagnose.traces.collectives import LATENCY_BOUND_BYTES, Collectives

# As nccl-tests defines bus bandwidth: so many times (n - 1)/n of the buffer cross each link.
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}


@dataclass(frozen=True)
class Traffic:
    """Of one kind of collective, on a mean rank."""

    kind: str
    group_size: int | None
    count: float
    mean_bytes: float | None
    transfer_us: float
    """From when the last known member arrived."""
    waiting_us: float
    bus_gb_per_s: float | None


def traffic(ranks: Sequence[Collectives]) -> list[Traffic]:
    """The longest first. Without a recorded size, a group is taken to be the whole job."""
    rows: dict[tuple[str, int], list[tuple[float, float, float]]] = defaultdict(list)
    for each in ranks:
        groups = np.where(each.group_sizes > 0, each.group_sizes, each.work.trace.world_size)
        columns = (groups, each.sizes, each.ends - each.joined, each.joined - each.starts)
        for kind, group, *row in zip(each.kinds, *(x.tolist() for x in columns), strict=True):
            rows[kind, group].append(tuple(row))
    found = []
    for (kind, group), values in rows.items():
        sizes, transfers, waits = np.array(values).T
        factor = _PASSES[kind] * (group - 1) / group if kind in _PASSES and group else 1
        # Only a part of a gloo message's transfer is seen.
        is_rated = (sizes >= LATENCY_BOUND_BYTES) & (kind not in ("send", "recv"))
        sized_us = transfers[is_rated].sum()
        found.append(
            Traffic(
                kind,
                group or None,
                len(values) / len(ranks),
                float(sizes[sizes > 0].mean()) if sizes.any() else None,
                float(transfers.sum()) / len(ranks),
                float(waits.sum()) / len(ranks),
                float(factor * sizes[is_rated].sum() / sized_us / 1e3) if sized_us > 1e-3 else None,
            )
        )
    return sorted(found, key=lambda each: -each.transfer_us - each.waiting_us)


def waiting_caused(ranks: Sequence[Collectives]) -> Floats:
    """For each rank, how long the median member waited for it in all its collectives.

    Each rank's first is left out, as the ranks start their profilers at different times.
    """
    numbers, starts, ends = (
        np.concatenate([getattr(each, column)[1:] for each in ranks])
        for column in ("numbers", "starts", "ends")
    )
    places = np.repeat(np.arange(len(ranks)), [len(each.numbers[1:]) for each in ranks])
    order = np.lexsort((starts, numbers))
    order = order[numbers[order] >= 0]
    _, firsts, sizes = np.unique(numbers[order], return_index=True, return_counts=True)
    middle = order[np.repeat(firsts + (sizes - 1) // 2, sizes)]
    waits = np.maximum(np.minimum(starts[order], ends[middle]) - starts[middle], 0)
    return np.bincount(places[order], waits, len(ranks)).astype(np.float64)
