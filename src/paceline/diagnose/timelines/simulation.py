"""Read a hybrid-parallel job's timeline, and simulate it with other durations of its operations.

The Parquet format and the method are those of ByteDance's StragglerAnalysis, from "Understanding
Stragglers in Large Model Training Using What-if Analysis" (arXiv 2505.05713): a transfer is timed
from when its last member began, and the gaps in which the host was late are closed.
"""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from paceline.diagnose.arrays import Bools, Floats, Ints, group_indices, latest
from paceline.diagnose.graph import DependencyGraph, GraphBuilder
from paceline.diagnose.sources import InputFile
from paceline.spec.errors import UserError
from paceline.spec.units import named

_BETWEEN_STAGES = ("forward-send", "forward-recv", "backward-send", "backward-recv")
_GATHER = "params-all-gather"
_EMBEDDING = "embedding-grads-all-reduce"
_CLIP = "optimizer-clip-main-grad"
_OVER_REPLICAS = (_GATHER, "grads-reduce-scatter", "separate-grads-all-reduce")
_SLACK_S = 5e-4  # operations that abut can seem to overlap by this much
_NO_TIME = -1
_INT_COLUMNS = {"step": "step", "replica": "dp_rank", "stage": "stage", "rank": "rank"}
_INT_COLUMNS |= {"chunk": "gmc", "seq_id": "seq_id"}
_NEEDED = [*_INT_COLUMNS.values(), "optype", "start_ts", "duration"]
_MAX_ROWS, _MAX_BYTES = 20_000_000, 2 << 30

FORWARD, BACKWARD = "forward-compute", "backward-compute"


@dataclass(frozen=True)
class Operations:
    """Columns with a row per operation, sorted by step, replica, stage and start, in seconds."""

    step: Ints
    replica: Ints
    stage: Ints
    rank: Ints
    chunk: Ints
    """The model chunk (virtual pipeline stage) that a pass runs, numbered over all stages."""
    seq_id: Ints  # the operation's index among its worker's operations of that kind in the step
    kind: Ints
    start: Floats
    end: Floats
    kinds: tuple[str, ...]

    def of(self, *kinds: str) -> Bools:
        return np.isin(self.kind, [self.kinds.index(each) for each in kinds if each in self.kinds])

    def only(self, rows: Bools | Ints) -> "Operations":
        columns = {each.name: getattr(self, each.name)[rows] for each in fields(self)[:-1]}
        return Operations(**columns, kinds=self.kinds)


def group_ids(*columns: Ints) -> Ints:
    """Give equal rows the same id. The ids ascend in the lexicographic order of the columns."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, indices = np.unique(column, return_inverse=True)
        numbers = np.unique(numbers * len(values) + indices, return_inverse=True)[1]
    return numbers


def read_operations(source: InputFile) -> tuple[Operations, list[str]] | None:
    """Return the complete steps' operations and any warnings, or None for another table."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(source.read(_MAX_BYTES)))
        if not {*_NEEDED} <= {*file.schema_arrow.names}:
            return None
        if file.metadata.num_rows > _MAX_ROWS:
            raise UserError(f"{source.path} is past the limit of {_MAX_ROWS:,} operations.")
        table = file.read(_NEEDED).drop_null()

        def column(name: str, kind: Any) -> Any:
            return table[name].cast(kind).to_numpy()

        kinds = table["optype"].cast(pa.string()).combine_chunks().dictionary_encode()
        start, length = (column(name, pa.float64()) for name in ("start_ts", "duration"))
        columns = {ours: column(theirs, pa.int64()) for ours, theirs in _INT_COLUMNS.items()}
        columns |= {"kind": kinds.indices.to_numpy(), "start": start, "end": start + length}
        operations = Operations(**columns, kinds=tuple(kinds.dictionary.to_pylist()))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{source.path} is a damaged Parquet file: {error}") from None
    operations = operations.only((length >= 0) & (length < 1e9) & (np.abs(start) < 1e12))
    order = np.lexsort((operations.start, operations.stage, operations.replica, operations.step))
    return _complete_steps(operations.only(order), source)


def _complete_steps(given: Operations, source: InputFile) -> tuple[Operations, list[str]]:
    """Keep the steps in which every replica has the usual number of passes through each chunk."""
    passes = given.only(given.of(FORWARD, BACKWARD) & (given.end > given.start))
    steps, indices = np.unique(passes.step, return_inverse=True)
    cells = group_ids(passes.step, passes.replica, passes.chunk, passes.kind)
    counts = np.bincount(cells)[cells]
    usual = int(np.median(counts)) if len(counts) else 0
    full = 2 * usual * len(np.unique(passes.replica)) * len(np.unique(passes.chunk))
    is_complete = (np.bincount(indices) == full) & (np.bincount(indices, counts != usual) == 0)
    # A complete step must not have extra passes of zero duration either.
    steps_of_all = given.step[given.of(FORWARD, BACKWARD) & np.isin(given.step, steps)]
    is_complete &= np.bincount(steps.searchsorted(steps_of_all)) == full
    absent = _absent(passes)
    if not is_complete.any():
        raise UserError(f"{source.path} has no step with all of every worker's passes.{absent}")
    warnings = []
    if not is_complete.all():
        lacking = named("step", steps[~is_complete].tolist())
        warnings.append(f"{source.path} lacks some passes of {lacking}, so those are left out.")
    if absent:
        warnings.append(f"{source.path} is not of the whole job.{absent}")
    return given.only(np.isin(given.step, steps[is_complete])), warnings


def _absent(passes: Operations) -> str:
    seen = {*zip(passes.replica.tolist(), passes.stage.tolist(), strict=True)}
    replicas, stages = (
        range(min(x.max(initial=-1) + 1, 1024)) for x in (passes.replica, passes.stage)
    )
    absent = [f"replica {r} at stage {s}" for r in replicas for s in stages if (r, s) not in seen]
    listed = ", ".join(absent[:8]) + ", ..." * (len(absent) > 8)
    return f" It has nothing from {listed}." if absent else ""


class Simulation:
    def __init__(self, operations: Operations) -> None:
        self._operations = ops = operations
        self.lengths = ops.end - ops.start
        """Each operation's duration in seconds, without the wait for its peers."""
        self.is_transfer = ~ops.of(FORWARD, BACKWARD, "gc", "optimizer")
        self._steps = group_ids(ops.step)
        self._workers = group_ids(ops.step, ops.replica, ops.stage)
        # Offset each worker's steps on one clock so that none overlap. One search then serves all.
        first = np.full(self._steps.max() + 1, np.inf)
        np.minimum.at(first, self._steps, ops.start)
        since, until = ops.start - first[self._steps], ops.end - first[self._steps]
        self._start, self._end = (x + self._workers * (until.max() + 1) for x in (since, until))
        self._builder = builder = GraphBuilder()
        self._starts, self._ends = builder.nodes(since), builder.nodes(until)
        is_pass, self._is_timed = ops.of(FORWARD, BACKWARD), ~ops.of(*_BETWEEN_STAGES)
        builder.link(builder.nodes(np.zeros(1)), self._starts[self._is_timed], 0, _NO_TIME)
        self._link_workers(is_pass, self._is_timed & ~is_pass)
        self._link_stages(FORWARD, 1)
        self._link_stages(BACKWARD, -1)
        self._link_lengths(since)
        self._graph = DependencyGraph(builder)

    def step_s(self, lengths: Floats) -> float:
        """Return the mean step time if the operations had these durations."""
        times = self._graph.run(np.append(lengths, 0)[self._graph.tags])
        ends = np.zeros(self._steps.max() + 1)
        np.maximum.at(ends, self._steps[self._is_timed], times[self._ends[self._is_timed]])
        return float(ends.mean())

    def evened(self, which: Bools) -> Floats:
        """Return durations in which `which` get their kind's mean, or its median for transfers."""
        lengths = self.lengths.copy()
        for rows in group_indices(self._operations.kind).values():
            middle = np.median if self.is_transfer[rows[0]] else np.mean
            lengths[rows[which[rows]]] = middle(self.lengths[rows])
        return lengths

    def _link_workers(self, is_pass: Bools, is_other: Bools) -> None:
        """Chain each worker's passes, and separately its other operations, which may overlap."""
        ops = self._operations
        for rows in map(np.flatnonzero, (is_pass, is_other)):
            self._follow(rows[:-1], rows[1:])
        others = np.flatnonzero(is_other & ~ops.of(_GATHER))
        self._follow(self._ended_before(is_pass, others), others)
        forwards = np.flatnonzero(ops.of(FORWARD))
        groups = group_ids(self._workers[forwards], ops.chunk[forwards])
        firsts = forwards[np.unique(groups, return_index=True)[1]]
        self._follow(self._ended_before(ops.of(_GATHER), firsts), firsts)

    def _link_stages(self, kind: str, onward: int) -> None:
        """Make each pass wait for its micro-batch's pass and transfer from the previous chunk."""
        ops = self._operations
        passes = by_chunk(ops, kind)[:, :, ::onward]
        senders, takers = passes[:, :, :-1].ravel(), passes[:, :, 1:].ravel()
        receipts = self._ended_before(ops.of(kind.replace("compute", "recv")), takers)
        is_known = (receipts >= 0) & (self._workers[receipts] == self._workers[takers])
        rows = receipts[is_known]
        began = np.maximum(ops.start[rows], ops.end[senders[is_known]])
        self.lengths[rows] = np.maximum(ops.end[rows] - began, 0)
        tags = np.where(is_known, receipts, _NO_TIME)
        self._builder.link(self._ends[senders], self._starts[takers], 0, tags)

    def _link_lengths(self, since: Floats) -> None:
        ops, link = self._operations, self._builder.link
        over_replicas, is_embedding = ops.of(*_OVER_REPLICAS), ops.of(_EMBEDDING)
        is_shared = over_replicas | is_embedding | ops.of(_CLIP)
        rows = np.flatnonzero(self._is_timed & ~is_shared)
        link(self._starts[rows], self._ends[rows], 0, rows)
        rows = np.flatnonzero(is_shared)
        within = np.where(over_replicas, ops.stage, ops.replica * is_embedding)
        groups = group_ids(*(each[rows] for each in (ops.step, ops.kind, ops.seq_id, within)))
        joined = np.zeros(groups.max(initial=-1) + 1)
        np.maximum.at(joined, groups, since[rows])
        self.lengths[rows] = np.maximum(since[rows] + self.lengths[rows] - joined[groups], 0)
        joins = self._builder.nodes(joined)[groups]
        link(self._starts[rows], joins, 0, _NO_TIME)
        link(joins, self._ends[rows], 0, rows)

    def _ended_before(self, which: Bools, rows: Ints) -> Ints:
        found = latest(self._end[which], self._start[rows] + _SLACK_S)
        return np.append(np.flatnonzero(which), -1)[found]

    def _follow(self, before: Ints, after: Ints) -> None:
        holds = (before >= 0) & (self._workers[before] == self._workers[after])
        self._builder.link(self._ends[before[holds]], self._starts[after[holds]], 0, _NO_TIME)


def by_chunk(ops: Operations, kind: str) -> Ints:
    """Return the rows of one kind of pass, of shape (steps, replicas, chunks, micro-batches)."""
    rows = np.flatnonzero(ops.of(kind))
    keys = [each[rows] for each in (ops.step, ops.replica, ops.chunk)]
    return rows[np.lexsort(keys[::-1])].reshape(*(len(np.unique(each)) for each in keys), -1)
