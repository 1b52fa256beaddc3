"""Put a job's ranks on one clock, and tell which of their events are the same collective.

Ranks start and stop recording at different places, so collectives cannot be paired by counting from
the start. But all members leave a collective at nearly the same moment.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline.diagnose.arrays import Floats, Ints, nearest
from paceline.diagnose.traces.details import Detail, collective_kind
from paceline.diagnose.traces.events import Kind
from paceline.diagnose.traces.work import Work

LEAST_WAIT_US, LATENCY_BOUND_BYTES = 100.0, 1 << 14

_MOST_SHIFT, _MOST_COMPARED = 128, 512
# Members' ends differ by tens of microseconds on one clock, so a smaller offset is no evidence.
_SAME_CLOCK_US, _SLACK_US = 50.0, 200.0
_MOST_MISFIT = 0.6
_MESSAGE = "send_recv"


class Key(NamedTuple):
    """Members of one collective agree on this."""

    kind: str
    group: str
    size: int
    route: tuple[int, int] | None = None
    """The sender and the receiver of a message, if the trace names them."""


@dataclass
class Collectives:
    """A row for each event of `work.comm`."""

    work: Work
    starts: Floats
    ends: Floats
    kinds: list[str]
    sizes: Floats
    """The larger of the input and the output in bytes, or 0 if unknown."""
    group_sizes: Ints
    """0 if unknown."""
    keys: dict[Key, Ints]
    sequences: Ints
    """PyTorch's own number for each, or -1."""
    numbers: Ints
    """The same on each member, or -1 if no other was found."""
    joined: Floats
    """When the last known member had arrived."""

    def shift(self, by_us: float) -> None:
        self.work.trace.shift(by_us)
        self.starts, self.ends = self.starts + by_us, self.ends + by_us


def match(works: Sequence[Work]) -> tuple[list[Collectives], list[float]]:
    """Each rank's collectives, and the microseconds that were added to its clock."""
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


def _describe(work: Work) -> Collectives:
    trace, events = work.trace, work.comm
    own, lanes = trace.detail[events], trace.lane[events].tolist()
    # Before PyTorch 2.2, only the range around a kernel's launch has its size.
    ranges = work.around(work.launch_times(events), trace.named(r"^[nr]ccl:", Kind.HOST))
    borrowed = np.where((own == 0) & (ranges >= 0), trace.detail[ranges], own)
    details = [trace.details[each] for each in borrowed]
    # One that was launched before the trace began says nothing, but a stream has one group.
    groups = {lane: each for lane, each in zip(lanes, details, strict=True) if each.group}
    names = {each: collective_kind(trace.names[each]) for each in np.unique(trace.name[events])}
    kinds, sizes, group_sizes, keys = [], [], [], defaultdict(list)
    for row, (name, lane, detail) in enumerate(
        zip(trace.name[events], lanes, details, strict=True)
    ):
        known, kind = detail if detail.group else groups.get(lane, Detail()), names[name]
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


def _route(detail: Detail, rank: int) -> tuple[int, int] | None:
    if detail.target is not None:
        return rank, detail.target
    return None if detail.source is None else (detail.source, rank)


def _align(ranks: list[Collectives]) -> list[float]:
    """Each rank is set by those before it with which it shares a group."""
    offsets, set_ends, waiting = [0.0] * len(ranks), dict[Key, Floats](), [*range(len(ranks))]
    while waiting:
        place = next((x for x in waiting if ranks[x].keys.keys() & set_ends.keys()), waiting[0])
        waiting.remove(place)
        own = {key: np.sort(ranks[place].ends[rows]) for key, rows in ranks[place].keys.items()}
        if not ranks[place].work.is_on_gpu:  # where a message's two sides end apart
            own = {key: ends for key, ends in own.items() if key.kind != _MESSAGE}
        offsets[place] = offset = _offset(
            [(set_ends[k], x) for k, x in own.items() if k in set_ends]
        )
        ranks[place].shift(offset)
        set_ends = {key: ends + offset for key, ends in own.items()} | set_ends
    return offsets


def _offset(pairs: list[tuple[Floats, Floats]]) -> float:
    """That brings the second ends of each pair closest to the first. None at all is preferred."""

    def gaps(offset: float) -> Floats:
        each = [ends + offset - theirs[nearest(theirs, ends + offset)] for theirs, ends in pairs]
        return np.abs(np.concatenate(each))

    def misfit(offset: float) -> float:
        """Steps are alike, so a shift by one fits too, but leaves more without a partner."""
        return float(np.minimum(gaps(offset), tolerance).mean())

    if not pairs or np.median(gaps(0)) <= _SAME_CLOCK_US:
        return 0.0
    theirs, ends = (each[:_MOST_COMPARED] for each in max(pairs, key=lambda x: min(map(len, x))))
    reach = min(_MOST_SHIFT, min(len(theirs), len(ends)) // 2)
    offsets = []
    for shift in range(-reach, reach + 1):
        one, other = theirs[max(shift, 0) :], ends[max(-shift, 0) :]
        offsets.append(float(np.median(one[: len(other)] - other[: len(one)])))
    tolerance = max(_SLACK_US, 4 * min(float(np.median(gaps(each))) for each in offsets))
    best = min(offsets, key=misfit)
    return best if misfit(best) < _MOST_MISFIT * misfit(0) else 0.0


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
    """A group's members issue its collectives in one order, so one shift pairs them all."""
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
    """Where sends and receives name no peer, those that end together are taken for a pair."""
    events = sorted(
        (float(each.ends[row]), float(each.starts[row]), place, row)
        for place, each in enumerate(members)
        for row in each.keys[key].tolist()
    )
    opened, places = -np.inf, set[int]()
    for end, start, place, row in events:
        if place in places or start > opened or end - opened > _SLACK_US + (end - start) / 20:
            count, opened, places = count + 1, end, set()
        places.add(place)
        members[place].numbers[row] = count - 1
    return count


def _number_messages(members: list[Collectives], key: Key, count: int) -> int:
    """A receive that had to wait is taken to have waited for another rank's latest send."""
    events = sorted(
        (float(each.ends[row]), place, row)
        for place, each in enumerate(members)
        for row in each.keys[key].tolist()
    )
    sent: dict[int, int] = {}
    for end, place, row in events:
        own = members[place]
        if own.kinds[row] == "send":
            sent.pop(place, None)
            sent[place] = row
            continue
        sender = next((each for each in reversed(sent) if each != place), None)
        if sender is not None and end - own.starts[row] > LEAST_WAIT_US:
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
