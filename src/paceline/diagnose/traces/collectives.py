"""Align the ranks' clocks, match their collectives, and measure bandwidth and waiting.

Ranks start and stop recording at different places, so collectives cannot be paired by counting from
the start. But all members leave a collective at nearly the same moment.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline.diagnose.arrays import Floats, Ints, nearest
from paceline.diagnose.traces.events import EventArgs, Kind, collective_kind
from paceline.diagnose.traces.work import RankEvents

MIN_WAIT_US, LATENCY_BOUND_BYTES = 100.0, 1 << 14

_MAX_SHIFT, _MAX_COMPARED = 128, 512
# Members' end times differ by tens of microseconds on one clock, so smaller offsets are ignored.
_SAME_CLOCK_US, _SLACK_US = 50.0, 200.0
_MAX_MISFIT = 0.6
_MESSAGE = "send_recv"
# nccl-tests' bus bandwidth: this many times (n - 1)/n of the buffer crosses each link.
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}


class Key(NamedTuple):
    """The properties on which all members of one collective agree."""

    kind: str
    group: str
    size: int
    route: tuple[int, int] | None = None
    """The sender and the receiver of a message, if the trace names them."""


@dataclass
class Collectives:
    """One rank's collectives, as columns with a row for each event of `work.comm`."""

    work: RankEvents
    starts: Floats
    ends: Floats
    kinds: list[str]
    sizes: Floats  # the larger of the input and the output in bytes, or 0 if unknown
    group_sizes: Ints  # the number of ranks in the group, or 0 if unknown
    keys: dict[Key, Ints]
    sequences: Ints  # PyTorch's sequence number, or -1
    numbers: Ints  # an id that is the same on every member, or -1 if no other member was found
    joined: Floats  # the time at which the last known member arrived

    def shift(self, by_us: float) -> None:
        self.work.trace.shift(by_us)
        self.starts, self.ends = self.starts + by_us, self.ends + by_us


def match(works: Sequence[RankEvents]) -> tuple[list[Collectives], list[float]]:
    """Return each rank's matched collectives, and the microseconds added to each clock."""
    origin = min(work.trace.origin_us for work in works)
    for work in works:
        work.trace.shift(work.trace.origin_us - origin)
        work.trace.origin_us = origin
    ranks = [_describe(work) for work in works]
    offsets, count = _align(ranks), 0
    for key in dict.fromkeys(key for each in ranks for key in each.keys):
        members = [each for each in ranks if key in each.keys]
        pairing = _number_kernels if members[0].work.is_on_gpu else _number_messages
        number = pairing if key.kind == _MESSAGE and not key.route else _number_in_turn
        if key.kind != _MESSAGE and all(_are_numbered(each, key) for each in members):
            number = _number_as_recorded
        count = number(members, key, count)
    _join(ranks, count)
    return ranks, offsets


def _describe(work: RankEvents) -> Collectives:
    trace, events = work.trace, work.comm
    own, lanes = trace.detail[events], trace.lane[events].tolist()
    # Before PyTorch 2.2, only the range around a kernel's launch has its size.
    ranges = work.enclosing(work.launch_times(events), trace.named(r"^[nr]ccl:", Kind.HOST))
    borrowed = np.where((own == 0) & (ranges >= 0), trace.detail[ranges], own)
    details = [trace.details[each] for each in borrowed]
    # A kernel launched before the trace began has no group, but a stream serves only one.
    groups = {lane: each for lane, each in zip(lanes, details, strict=True) if each.group}
    names = {each: collective_kind(trace.names[each]) for each in np.unique(trace.name[events])}
    kinds, sizes, group_sizes, keys = [], [], [], defaultdict(list)
    columns = zip(trace.name[events], lanes, details, strict=True)
    for row, (name, lane, detail) in enumerate(columns):
        known, kind = detail if detail.group else groups.get(lane, EventArgs()), names[name]
        is_sized = not (work.is_on_gpu or kind == "all_to_all")
        shared_kind = _MESSAGE if kind in ("send", "recv") else kind
        key = Key(shared_kind, known.group, detail.sent_bytes * is_sized)
        keys[key._replace(route=_route(detail, trace.rank))].append(row)
        kinds.append(collective_kind(detail.collective) if detail.collective else kind)
        group_sizes.append(known.group_size)
        size = max(detail.sent_bytes, detail.received_bytes)
        is_one_part = kind == "all_gather" and not detail.received_bytes
        sizes.append(size * max(trace.world_size, 1) if is_one_part else size)
    return Collectives(
        work,
        trace.start[events],
        trace.end[events],
        kinds,
        np.array(sizes, float),
        np.array(group_sizes, np.int64),
        {key: np.array(rows) for key, rows in keys.items()},
        np.array([-1 if each.sequence is None else each.sequence for each in details], np.int64),
        np.full(len(events), -1),
        trace.start[events],
    )


def _route(detail: EventArgs, rank: int) -> tuple[int, int] | None:
    if detail.target is not None:
        return rank, detail.target
    return None if detail.source is None else (detail.source, rank)


def _align(ranks: list[Collectives]) -> list[float]:
    """Shift each rank's clock to match the already aligned ranks that share a group with it."""
    offsets, set_ends, waiting = [0.0] * len(ranks), dict[Key, Floats](), [*range(len(ranks))]
    while waiting:
        index = next((x for x in waiting if ranks[x].keys.keys() & set_ends.keys()), waiting[0])
        waiting.remove(index)
        own = {key: np.sort(ranks[index].ends[rows]) for key, rows in ranks[index].keys.items()}
        if not ranks[index].work.is_on_gpu:  # gloo's send and receive end at different times
            own = {key: ends for key, ends in own.items() if key.kind != _MESSAGE}
        common = [(set_ends[k], x) for k, x in own.items() if k in set_ends]
        offsets[index] = offset = _offset(common)
        ranks[index].shift(offset)
        set_ends = {key: ends + offset for key, ends in own.items()} | set_ends
    return offsets


def _offset(pairs: list[tuple[Floats, Floats]]) -> float:
    """Return the offset that best aligns each pair's second end times with its first, or 0."""

    def gaps(offset: float) -> Floats:
        each = [ends + offset - theirs[nearest(theirs, ends + offset)] for theirs, ends in pairs]
        return np.abs(np.concatenate(each))

    def misfit(offset: float) -> float:
        """Score an offset. A shift by a whole step fits too, but leaves more ends unmatched."""
        return float(np.minimum(gaps(offset), tolerance).mean())

    if not pairs or np.median(gaps(0)) <= _SAME_CLOCK_US:
        return 0.0
    theirs, ends = (each[:_MAX_COMPARED] for each in max(pairs, key=lambda x: min(map(len, x))))
    reach = min(_MAX_SHIFT, min(len(theirs), len(ends)) // 2)
    offsets = []
    for shift in range(-reach, reach + 1):
        one, other = theirs[max(shift, 0) :], ends[max(-shift, 0) :]
        offsets.append(float(np.median(one[: len(other)] - other[: len(one)])))
    tolerance = max(_SLACK_US, 4 * min(float(np.median(gaps(each))) for each in offsets))
    best = min(offsets, key=misfit)
    return best if misfit(best) < _MAX_MISFIT * misfit(0) else 0.0


def _are_numbered(member: Collectives, key: Key) -> bool:
    own = member.sequences[member.keys[key]]
    return bool(own.min() >= 0 and len(np.unique(own)) == len(own))


def _number_as_recorded(members: list[Collectives], key: Key, count: int) -> int:
    known = np.unique(np.concatenate([each.sequences[each.keys[key]] for each in members]))
    for member in members:
        rows = member.keys[key]
        member.numbers[rows] = count + np.searchsorted(known, member.sequences[rows])
    return count + len(known)


def _number_in_turn(members: list[Collectives], key: Key, count: int) -> int:
    """Match collectives by position: members issue them in one order, so one shift pairs all."""
    first = max(members, key=lambda each: len(each.keys[key]))
    starts, ends = first.starts[first.keys[key]], first.ends[first.keys[key]]
    order = ends.argsort()
    for member in members:
        rows = member.keys[key]
        turns = np.arange(len(rows))
        shifts = order[nearest(ends[order], member.ends[rows])] - turns
        values, votes = np.unique(shifts, return_counts=True)
        turns = np.clip(wanted := turns + values[votes.argmax()], 0, len(ends) - 1)
        apart = np.maximum(member.starts[rows] - ends[turns], starts[turns] - member.ends[rows])
        member.numbers[rows] = np.where((turns == wanted) & (apart < _SLACK_US), count + turns, -1)
    return count + len(ends)


def _number_kernels(members: list[Collectives], key: Key, count: int) -> int:
    """Match sends and receives that name no peer, by pairing kernels that end together."""
    events = sorted(
        (float(each.ends[row]), float(each.starts[row]), index, row)
        for index, each in enumerate(members)
        for row in each.keys[key].tolist()
    )
    opened, indices = -np.inf, set[int]()
    for end, start, index, row in events:
        if index in indices or start > opened or end - opened > _SLACK_US + (end - start) / 20:
            count, opened, indices = count + 1, end, set()
        indices.add(index)
        members[index].numbers[row] = count - 1
    return count


def _number_messages(members: list[Collectives], key: Key, count: int) -> int:
    """Match each gloo receive that had to wait with another rank's latest send."""
    events = sorted(
        (float(each.ends[row]), index, row)
        for index, each in enumerate(members)
        for row in each.keys[key].tolist()
    )
    sent: dict[int, int] = {}
    for end, index, row in events:
        own = members[index]
        if own.kinds[row] == "send":
            sent.pop(index, None)
            sent[index] = row
            continue
        sender = next((each for each in reversed(sent) if each != index), None)
        if sender is not None and end - own.starts[row] > MIN_WAIT_US:
            own.numbers[row] = members[sender].numbers[sent.pop(sender)] = count
            count += 1
    return count


def _join(ranks: list[Collectives], count: int) -> None:
    sizes, joined = np.zeros(count + 1, np.int64), np.full(count + 1, -np.inf)
    for each in ranks:
        np.add.at(sizes, each.numbers, 1)
        np.maximum.at(joined, each.numbers, each.starts)
    for each in ranks:
        each.numbers[sizes[each.numbers] < 2] = -1
        last = np.where(each.numbers < 0, each.starts, joined[each.numbers])
        each.joined = np.minimum(last, each.ends)


@dataclass(frozen=True)
class Traffic:
    """The totals of one kind of collective, averaged over the ranks."""

    kind: str
    group_size: int | None
    count: float
    mean_bytes: float | None
    transfer_us: float  # the time after the last known member arrived
    waiting_us: float
    bus_gb_per_s: float | None


def traffic(ranks: Sequence[Collectives]) -> list[Traffic]:
    """Sum the collectives by kind, longest first. A group of unknown size is the whole job."""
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
    """For each rank, return how long the median member of its collectives waited for it.

    Each rank's first collective is skipped, as ranks start their profilers at different times.
    """
    numbers, starts, ends = (
        np.concatenate([getattr(each, column)[1:] for each in ranks])
        for column in ("numbers", "starts", "ends")
    )
    indices = np.repeat(np.arange(len(ranks)), [len(each.numbers[1:]) for each in ranks])
    order = np.lexsort((starts, numbers))
    order = order[numbers[order] >= 0]
    _, firsts, sizes = np.unique(numbers[order], return_index=True, return_counts=True)
    middle = order[np.repeat(firsts + (sizes - 1) // 2, sizes)]
    waits = np.maximum(np.minimum(starts[order], ends[middle]) - starts[middle], 0)
    return np.bincount(indices[order], waits, len(ranks)).astype(np.float64)
