"""Read a table of operations, in the format of ByteDance's StragglerAnalysis."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from paceline.diagnose.arrays import Bools, Floats, Ints
from paceline.diagnose.sources import Source
from paceline.spec.errors import UserError
from paceline.spec.units import named

_WHOLE = {"step": "step", "replica": "dp_rank", "stage": "stage", "rank": "rank", "chunk": "gmc"}
_NEEDED = [*_WHOLE.values(), "optype", "start_ts", "duration", "seq_id"]
_MOST_ROWS, _MOST_BYTES = 20_000_000, 2 << 30

FORWARD, BACKWARD = "forward-compute", "backward-compute"


@dataclass(frozen=True)
class Operations:
    """In the order of step, replica, stage and start. Times are in seconds."""

    step: Ints
    replica: Ints
    stage: Ints
    rank: Ints
    chunk: Ints
    """The part of the model that a pass is through, counted over all stages."""
    turn: Ints
    """Among a worker's operations of that kind in the step."""
    kind: Ints
    start: Floats
    end: Floats
    kinds: tuple[str, ...]

    def of(self, *kinds: str) -> Bools:
        return np.isin(self.kind, [self.kinds.index(each) for each in kinds if each in self.kinds])

    def only(self, rows: Bools | Ints) -> "Operations":
        columns = {each.name: getattr(self, each.name)[rows] for each in fields(self)[:-1]}
        return Operations(**columns, kinds=self.kinds)


def numbered(*columns: Ints) -> Ints:
    """Rows that are alike get one number, counting up in the columns' order."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, places = np.unique(column, return_inverse=True)
        numbers = np.unique(numbers * len(values) + places, return_inverse=True)[1]
    return numbers


def read_operations(source: Source) -> tuple[Operations, list[str]] | None:
    """Those of the steps that are whole, with warnings. None if it is some other table."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(source.read(_MOST_BYTES)))
        if not {*_NEEDED} <= {*file.schema_arrow.names}:
            return None
        if file.metadata.num_rows > _MOST_ROWS:
            raise UserError(f"{source.path} is past the limit of {_MOST_ROWS:,} operations.")
        table = file.read(_NEEDED).drop_null()

        def column(name: str, kind: Any) -> Any:
            return table[name].cast(kind).to_numpy()

        kinds = table["optype"].cast(pa.string()).combine_chunks().dictionary_encode()
        start, length = (column(name, pa.float64()) for name in ("start_ts", "duration"))
        columns = {
            ours: column(theirs, pa.int64())
            for ours, theirs in (_WHOLE | {"turn": "seq_id"}).items()
        }
        columns |= {"kind": kinds.indices.to_numpy(), "start": start, "end": start + length}
        operations = Operations(**columns, kinds=tuple(kinds.dictionary.to_pylist()))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{source.path} is a damaged Parquet file: {error}") from None
    operations = operations.only((length >= 0) & (length < 1e9) & (np.abs(start) < 1e12))
    order = np.lexsort((operations.start, operations.stage, operations.replica, operations.step))
    return _whole_steps(operations.only(order), source)


def _whole_steps(given: Operations, source: Source) -> tuple[Operations, list[str]]:
    """Those in which every replica has the usual number of each pass through every chunk."""
    passes = given.only(given.of(FORWARD, BACKWARD) & (given.end > given.start))
    steps, places = np.unique(passes.step, return_inverse=True)
    cells = numbered(passes.step, passes.replica, passes.chunk, passes.kind)
    counts = np.bincount(cells)[cells]
    usual = int(np.median(counts)) if len(counts) else 0
    full = 2 * usual * len(np.unique(passes.replica)) * len(np.unique(passes.chunk))
    is_whole = (np.bincount(places) == full) & (np.bincount(places, counts != usual) == 0)
    # Nor may it have more passes beside those, that took no time.
    steps_of_all = given.step[given.of(FORWARD, BACKWARD) & np.isin(given.step, steps)]
    is_whole &= np.bincount(steps.searchsorted(steps_of_all)) == full
    absent = _absent(passes)
    if not is_whole.any():
        raise UserError(f"{source.path} has no step with all of every worker's passes.{absent}")
    warnings = []
    if not is_whole.all():
        lacking = named("step", steps[~is_whole].tolist())
        warnings.append(f"{source.path} lacks some passes of {lacking}, so those are left out.")
    if absent:
        warnings.append(f"{source.path} is not of the whole job.{absent}")
    return given.only(np.isin(given.step, steps[is_whole])), warnings


def _absent(passes: Operations) -> str:
    seen = {*zip(passes.replica.tolist(), passes.stage.tolist(), strict=True)}
    replicas, stages = (
        range(min(x.max(initial=-1) + 1, 1024)) for x in (passes.replica, passes.stage)
    )
    absent = [f"replica {r} at stage {s}" for r in replicas for s in stages if (r, s) not in seen]
    listed = ", ".join(absent[:8]) + ", ..." * (len(absent) > 8)
    return f" It has nothing from {listed}." if absent else ""
