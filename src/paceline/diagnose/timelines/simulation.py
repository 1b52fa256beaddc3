"""Time the steps of a hybrid-parallel job, for any lengths of its operations.

The method is that of "Understanding Stragglers in Large Model Training Using What-if Analysis"
(arXiv 2505.05713): a transfer's length counts from when its last member began, and the gaps in
which the host was late are closed.
"""

import numpy as np

from paceline.diagnose.arrays import Bools, Floats, Ints, groups_of, latest
from paceline.diagnose.graph import Graph, Sketch
from paceline.diagnose.timelines.operations import BACKWARD, FORWARD, Operations, numbered

_BETWEEN_STAGES = ("forward-send", "forward-recv", "backward-send", "backward-recv")
_GATHER = "params-all-gather"
_EMBEDDING = "embedding-grads-all-reduce"
_CLIP = "optimizer-clip-main-grad"
_OVER_REPLICAS = (_GATHER, "grads-reduce-scatter", "separate-grads-all-reduce")
_SLACK_S = 5e-4  # operations that abut can seem to overlap by this much
_NO_TIME = -1


class Simulation:
    def __init__(self, operations: Operations) -> None:
        self._operations = ops = operations
        self.lengths = ops.end - ops.start
        """Of each operation, without its waiting."""
        self.is_transfer = ~ops.of(FORWARD, BACKWARD, "gc", "optimizer")
        self._steps, self._workers = numbered(ops.step), numbered(ops.step, ops.replica, ops.stage)
        # One clock on which no two workers' steps overlap lets one search serve them all.
        first = np.full(self._steps.max() + 1, np.inf)
        np.minimum.at(first, self._steps, ops.start)
        since, until = ops.start - first[self._steps], ops.end - first[self._steps]
        self._start, self._end = (x + self._workers * (until.max() + 1) for x in (since, until))
        self._sketch = sketch = Sketch()
        self._starts, self._ends = sketch.nodes(since), sketch.nodes(until)
        is_pass, self._is_timed = ops.of(FORWARD, BACKWARD), ~ops.of(*_BETWEEN_STAGES)
        sketch.link(sketch.nodes(np.zeros(1)), self._starts[self._is_timed], 0, _NO_TIME)
        self._link_workers(is_pass, self._is_timed & ~is_pass)
        self._link_stages(FORWARD, 1)
        self._link_stages(BACKWARD, -1)
        self._link_lengths(since)
        self._graph = Graph(sketch)

    def step_s(self, lengths: Floats) -> float:
        """The mean."""
        times = self._graph.run(np.append(lengths, 0)[self._graph.tags])
        ends = np.zeros(self._steps.max() + 1)
        np.maximum.at(ends, self._steps[self._is_timed], times[self._ends[self._is_timed]])
        return float(ends.mean())

    def evened(self, which: Bools) -> Floats:
        """Work takes its kind's mean, as it could be shared out. A transfer takes the median."""
        lengths = self.lengths.copy()
        for rows in groups_of(self._operations.kind).values():
            middle = np.median if self.is_transfer[rows[0]] else np.mean
            lengths[rows[which[rows]]] = middle(self.lengths[rows])
        return lengths

    def _link_workers(self, is_pass: Bools, is_other: Bools) -> None:
        """Passes are in a row, and so is the rest, which may run beside them."""
        ops = self._operations
        for rows in map(np.flatnonzero, (is_pass, is_other)):
            self._follow(rows[:-1], rows[1:])
        others = np.flatnonzero(is_other & ~ops.of(_GATHER))
        self._follow(self._ended_before(is_pass, others), others)
        forwards = np.flatnonzero(ops.of(FORWARD))
        firsts = forwards[
            np.unique(numbered(self._workers[forwards], ops.chunk[forwards]), return_index=True)[1]
        ]
        self._follow(self._ended_before(ops.of(_GATHER), firsts), firsts)

    def _link_stages(self, kind: str, onward: int) -> None:
        """A pass needs that of the same micro-batch through the chunk before, and its transfer."""
        ops = self._operations
        passes = by_chunk(ops, kind)[:, :, ::onward]
        senders, takers = passes[:, :, :-1].ravel(), passes[:, :, 1:].ravel()
        receipts = self._ended_before(ops.of(kind.replace("compute", "recv")), takers)
        is_known = (receipts >= 0) & (self._workers[receipts] == self._workers[takers])
        rows = receipts[is_known]
        began = np.maximum(ops.start[rows], ops.end[senders[is_known]])
        self.lengths[rows] = np.maximum(ops.end[rows] - began, 0)
        tags = np.where(is_known, receipts, _NO_TIME)
        self._sketch.link(self._ends[senders], self._starts[takers], 0, tags)

    def _link_lengths(self, since: Floats) -> None:
        ops, link = self._operations, self._sketch.link
        over_replicas, is_embedding = ops.of(*_OVER_REPLICAS), ops.of(_EMBEDDING)
        is_shared = over_replicas | is_embedding | ops.of(_CLIP)
        rows = np.flatnonzero(self._is_timed & ~is_shared)
        link(self._starts[rows], self._ends[rows], 0, rows)
        rows = np.flatnonzero(is_shared)
        within = np.where(over_replicas, ops.stage, ops.replica * is_embedding)
        groups = numbered(*(each[rows] for each in (ops.step, ops.kind, ops.turn, within)))
        joined = np.zeros(groups.max(initial=-1) + 1)
        np.maximum.at(joined, groups, since[rows])
        self.lengths[rows] = np.maximum(since[rows] + self.lengths[rows] - joined[groups], 0)
        joins = self._sketch.nodes(joined)[groups]
        link(self._starts[rows], joins, 0, _NO_TIME)
        link(joins, self._ends[rows], 0, rows)

    def _ended_before(self, which: Bools, rows: Ints) -> Ints:
        found = latest(self._end[which], self._start[rows] + _SLACK_S)
        return np.append(np.flatnonzero(which), -1)[found]

    def _follow(self, before: Ints, after: Ints) -> None:
        holds = (before >= 0) & (self._workers[before] == self._workers[after])
        self._sketch.link(self._ends[before[holds]], self._starts[after[holds]], 0, _NO_TIME)


def by_chunk(ops: Operations, kind: str) -> Ints:
    """The rows of those passes, as (steps, replicas, chunks, micro-batches)."""
    rows = np.flatnonzero(ops.of(kind))
    keys = [each[rows] for each in (ops.step, ops.replica, ops.chunk)]
    return rows[np.lexsort(keys[::-1])].reshape(*(len(np.unique(each)) for each in keys), -1)
