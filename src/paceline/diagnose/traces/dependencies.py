"""Build one dependency graph over all of a job's ranks from their traces.

A rank has a *host*, which is a chain of points in time, and *lanes* of work that the host launches:
a GPU's streams, or gloo's collectives. Work keeps its measured duration, but waiting does not. So a
wait that the graph cannot explain is missing from the replay, and shows as its error.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from paceline.diagnose.arrays import Floats, Ints, group_indices, latest
from paceline.diagnose.graph import DependencyGraph, GraphBuilder
from paceline.diagnose.traces.collectives import LATENCY_BOUND_BYTES, MIN_WAIT_US, Collectives
from paceline.diagnose.traces.events import Kind
from paceline.diagnose.traces.work import SYNCHRONISING

_NEXT_US, _SIGNAL_US = 10.0, 30.0  # the longest gap after an event: on its lane, and across lanes
_FULL_QUEUE = 256  # CUDA holds about 1,000 launches, and then blocks
_MIN_HOLE_US = 1000.0


class Activity(IntEnum):
    HOST = 0
    COMPUTE = 1
    COPY = 2
    COMMUNICATION = 3
    LATENCY = 4  # gaps between kernels, and collectives too small for bandwidth to matter
    UNRECORDED = 5


class Tag(NamedTuple):
    """What an edge of the graph spends its time on."""

    rank_index: int  # the index among the traced ranks
    part: Activity
    name: str


def build(ranks: Sequence[Collectives]) -> tuple[DependencyGraph, list[Tag], Ints]:
    """Return the graph, its tags, and the (ranks, 2) nodes at which the steps start and end."""
    builder, tags = GraphBuilder(), dict[Tag, int]()
    members = [_Rank(builder, tags, index, each) for index, each in enumerate(ranks)]
    # The last entry absorbs the unmatched collectives, whose number is -1.
    joined = np.zeros(max(each.numbers.max(initial=-1) for each in ranks) + 2)
    for member in members:
        np.maximum.at(joined, *member.arrivals)
    joins = builder.nodes(joined)
    bounds = [member.link(joins, joined) for member in members]
    return DependencyGraph(builder), [*tags], np.array(bounds)


class _Rank:
    def __init__(
        self, builder: GraphBuilder, tags: dict[Tag, int], index: int, collectives: Collectives
    ) -> None:
        self._builder, self._tags = builder, tags
        self._index, self._collectives = index, collectives
        self._work = work = collectives.work
        trace = work.trace
        if work.is_on_gpu:
            self._events, lanes = work.all, trace.lane[work.all]
        else:  # gloo's collectives share a link, so they form one lane
            self._events = work.comm[collectives.ends.argsort(kind="stable")]
            lanes = np.zeros(len(work.comm), np.int64)
        self._lanes = list(group_indices(lanes).values())
        self._start, self._end = trace.start[self._events], trace.end[self._events]
        self._free = np.full(len(lanes), -np.inf)
        """For each event, the time at which the previous event on its lane ended."""
        for rows in self._lanes:
            self._end[rows] = np.maximum.accumulate(self._end[rows])
            self._free[rows[1:]] = self._end[rows[:-1]]
        self._start = np.maximum(self._start, self._free)
        self._calls, self._launched = work.launchers(self._events), work.launch_times(self._events)
        self._is_comm = np.isin(self._events, work.comm)
        self._own = work.comm.searchsorted(self._events[self._is_comm])
        """The rows of the communication events in `collectives`."""
        self.arrivals = collectives.numbers[self._own], self._start[self._is_comm]
        self._latency = self._tag(Activity.LATENCY)

    def link(self, joins: Ints, joined: Floats) -> Ints:
        """Add this rank to the graph, and return the nodes at which its steps start and end."""
        self._ready, self._ends = self._builder.nodes(self._start), self._builder.nodes(self._end)
        moments, nodes = (self._link_gpu_host if self._work.is_on_gpu else self._link_cpu_host)()
        link, rows = self._builder.link, np.flatnonzero(self._calls >= 0)
        launched, host = self._launched[rows], self._tag(Activity.HOST)
        call_us = np.minimum(self._work.lengths(self._calls[rows]), self._most_call_us(rows))
        delays = np.minimum(self._start[rows] - launched, call_us + _SIGNAL_US)
        link(nodes[moments.searchsorted(launched)], self._ready[rows], delays, host)
        for rows in self._lanes:
            delays = np.minimum((self._start - self._free)[rows[1:]], _NEXT_US)
            link(self._ends[rows[:-1]], self._ready[rows[1:]], delays, self._latency)
        starts = self._link_holes(self._link_across_streams())
        self._link_work(starts)
        self._link_collectives(starts, joins, joined)
        return np.array([self._bound(each, moments, nodes) for each in self._work.window])

    def _most_call_us(self, rows: Ints) -> Floats:
        """Bound each launch's own time. A launch into a full queue also waits for room."""
        done = np.sort(self._end).searchsorted(self._launched[rows])
        is_full = np.sort(self._launched).searchsorted(self._launched[rows]) - done > _FULL_QUEUE
        return np.where(is_full, _SIGNAL_US, np.inf)

    def _link_gpu_host(self) -> tuple[Floats, Ints]:
        """Chain the CUDA calls of all launching threads, since Python's threads take turns."""
        trace, rows = self._work.trace, np.flatnonzero(self._calls >= 0)
        calls = self._calls[rows]
        is_blocked = self._work.lengths(calls) > np.maximum(self._most_call_us(rows), MIN_WAIT_US)
        has_outlasted = trace.end[calls] >= self._end[rows]
        is_copy = trace.kind[self._events[rows]] == Kind.COPY
        waits = trace.named(f"{SYNCHRONISING}|^(?:cuda|hip)Free$", Kind.CALL)
        waits &= np.isin(trace.lane, trace.lane[calls])
        waits[calls[is_blocked | (is_copy & has_outlasted)]] = True
        began, ended = trace.start[waits], trace.end[waits]
        moments = np.unique(np.concatenate([trace.start[calls], began, ended, self._work.window]))
        nodes, awaited = self._builder.nodes(moments), latest(self._end, ended)
        began, ended, awaited = began[awaited >= 0], ended[awaited >= 0], awaited[awaited >= 0]
        indices, delays = moments.searchsorted(ended), np.diff(moments)
        host = self._tag(Activity.HOST)
        after = ended - np.maximum(self._end[awaited], began)
        self._builder.link(self._ends[awaited], nodes[indices], after, host)
        np.minimum.at(delays, indices[indices > 0] - 1, after[indices > 0])
        self._builder.link(nodes[:-1], nodes[1:], delays * bool(len(calls)), host)
        return moments, nodes

    def _link_cpu_host(self) -> tuple[Floats, Ints]:
        """Chain the CPU's operators. A long gap in which a collective ends counts as a wait."""
        trace, operators = self._work.trace, self._work.compute
        began, ended = trace.start[operators], trace.end[operators]
        moments = np.unique(np.concatenate([began, ended, self._work.window]))
        nodes, delays = self._builder.nodes(moments), np.diff(moments)
        running = np.append(operators, -1)[latest(began, moments[:-1])]
        is_gap = (running < 0) | (trace.end[running] <= moments[:-1])
        tags = np.where(is_gap, self._tag(Activity.HOST), self._tags_of(running, Activity.COMPUTE))
        last = latest(self._end, moments[1:])
        last_end = np.append(self._end, -np.inf)[last]
        waits = np.flatnonzero(is_gap & (delays > MIN_WAIT_US) & (last_end > moments[:-1]))
        delays[waits] = moments[waits + 1] - last_end[waits]
        self._builder.link(self._ends[last[waits]], nodes[waits + 1], delays[waits], tags[waits])
        self._builder.link(nodes[:-1], nodes[1:], delays, tags)
        return moments, nodes

    def _link_across_streams(self) -> Floats:
        """Add dependencies between streams, and return when each event was known to be ready.

        A trace does not say which event a stream waited for, so it is taken to be the last to end.
        An event may have waited if it is a collective, follows a StreamWaitEvent, or began late.
        """
        trace, order = self._work.trace, self._launched.argsort(kind="stable")
        called = np.where(self._calls >= 0, trace.end[self._calls], -np.inf)
        ready: Floats = np.maximum(self._free, called)
        may_wait = self._is_comm | (self._start - ready > _NEXT_US)
        requests = trace.start[trace.named("StreamWaitEvent$", Kind.CALL)]
        asked = self._launched[order].searchsorted(requests)
        may_wait[order[asked[asked < len(order)]]] = True
        rows, lanes = np.flatnonzero(may_wait), trace.lane[self._events]
        awaited, ends = np.full(len(rows), -1), np.append(self._end, -np.inf)
        for lane in self._lanes if len(self._lanes) > 1 else ():
            done = self._end[lane].searchsorted(self._start[rows], "right")
            launches = np.maximum.accumulate(self._launched[lane])
            queued = launches.searchsorted(self._launched[rows], "right")
            found = np.append(-1, lane)[np.minimum(done, queued)]
            is_later = (lanes[rows] != lanes[lane[0]]) & (ends[found] > ends[awaited])
            awaited[is_later] = found[is_later]
        rows, awaited = rows[awaited >= 0], awaited[awaited >= 0]
        delays = np.minimum(self._start[rows] - ends[awaited], _SIGNAL_US)
        self._builder.link(self._ends[awaited], self._ready[rows], delays, self._latency)
        ready[rows] = np.maximum(ready[rows], ends[awaited])
        return ready

    def _link_holes(self, ready: Floats) -> Ints:
        """Treat long holes in a GPU's queue as unrecorded work. Return the events' start nodes."""
        holes, starts = np.where(np.isfinite(ready), self._start - ready, 0), self._ready.copy()
        rows = np.flatnonzero((holes > _MIN_HOLE_US) & self._work.is_on_gpu)
        starts[rows] = self._builder.nodes(self._start[rows])
        unrecorded = self._tag(Activity.UNRECORDED)
        self._builder.link(self._ready[rows], starts[rows], holes[rows], unrecorded)
        return starts

    def _link_work(self, starts: Ints) -> None:
        rows = np.flatnonzero(~self._is_comm)
        events = self._events[rows]
        copies = self._tags_of(events, Activity.COPY)
        kernels = self._tags_of(events, Activity.COMPUTE)
        tags = np.where(self._work.trace.kind[events] == Kind.COPY, copies, kernels)
        self._builder.link(starts[rows], self._ends[rows], (self._end - self._start)[rows], tags)

    def _link_collectives(self, starts: Ints, joins: Ints, joined: Floats) -> None:
        link, rows, (numbers, arrived) = self._builder.link, self._is_comm, self.arrivals
        sizes, shared = self._collectives.sizes[self._own], numbers >= 0
        tags = self._tags_of(self._events[rows], Activity.COMMUNICATION)
        tags[(sizes > 0) & (sizes < LATENCY_BOUND_BYTES)] = self._latency
        transfers = self._end[rows] - np.where(shared, joined[numbers], arrived)
        link(starts[rows], self._ends[rows], transfers, tags)
        shared &= transfers > 0  # a root may leave before the last rank arrives, without waiting
        link(starts[rows][numbers >= 0], joins[numbers[numbers >= 0]], 0, self._latency)
        link(joins[numbers[shared]], self._ends[rows][shared], transfers[shared], tags[shared])

    def _bound(self, moment: float, moments: Floats, nodes: Ints) -> int:
        """Add a node for the time at which all work launched before `moment` is done."""
        known = self._launched if (self._calls >= 0).any() else self._start  # without the host
        before = (rows[known[rows] < moment] for rows in self._lanes)
        last = [each[-1] for each in before if len(each) and self._work.is_on_gpu]
        (node,) = self._builder.nodes(np.array([self._end[last].max(initial=moment)]))
        sources = np.append(self._ends[last], nodes[moments.searchsorted(moment)])
        self._builder.link(sources, node, 0, self._latency)
        return int(node)

    def _tags_of(self, events: Ints, part: Activity) -> Ints:
        names, indices = np.unique(self._work.trace.name[events], return_inverse=True)
        tags = [self._tag(part, self._work.trace.names[each]) for each in names]
        return np.array(tags, np.int64)[indices]

    def _tag(self, part: Activity, name: str = "") -> int:
        return self._tags.setdefault(Tag(self._index, part, name), len(self._tags))
