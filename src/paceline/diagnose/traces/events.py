"""Load one rank's trace into NumPy columns, with the arguments of its collectives and matmuls."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from paceline.diagnose.arrays import Bools, Floats, Intervals, Ints
from paceline.diagnose.sources import InputFile
from paceline.diagnose.traces.parsing import Parser, RawArgs, TraceEvent
from paceline.spec.cluster.layout import MAX_DEVICES
from paceline.spec.errors import UserError

T = TypeVar("T")
COMMUNICATION = re.compile(r"(?i)[nr]ccl|msccl")
DETAILED = re.compile(
    r"(?i)[nr]ccl|^gloo:|^record_param_comms$|^aten::(?:add|b|badd|_scaled_)?b?mm$|^aten::cudnn_conv"
)

_VALUE_BYTES = {"double": 8, "long": 8, "float8": 1, "half": 2, "16": 2, "short": 2}
_VALUE_BYTES |= {"byte": 1, "char": 1, "bool": 1}
_COLLECTIVE_KINDS = (
    "reduce_scatter",
    "all_reduce",
    "all_gather",
    "all_to_all",
    "send_recv",
    "broadcast",
    "barrier",
    "gather",
    "scatter",
    "reduce",
    "send",
    "recv",
)
_MAX_VALUES = 1 << 50


class EventArgs(NamedTuple):
    """An event's parsed arguments: what a collective moved, or a matmul's input shapes."""

    sent_bytes: int = 0
    received_bytes: int = 0
    collective: str = ""
    group: str = ""
    group_size: int = 0
    shapes: tuple[tuple[int, ...], ...] = ()
    dtype: str = ""
    source: int | None = None
    target: int | None = None
    """The rank that a send goes to. `source` is the rank that a receive comes from."""
    sequence: int | None = None
    """The sequence number in the group, which is the same on all members of a collective."""


def detail_of(given: RawArgs) -> EventArgs:
    if given.collective is None:
        return _of_inputs(bytes(given.dims), bytes(given.types))
    size = _value_bytes(str(given.dtype))
    sent, received, ranks = map(_count, (given.sent, given.received, given.group_size))
    group = "" if given.group is None else str(given.group)
    numbers = (given.source, given.target, given.sequence)
    source, target, sequence = (x if x == _count(x) else None for x in numbers)
    detail = EventArgs(sent * size, received * size, str(given.collective), group, ranks)
    return detail._replace(source=source, target=target, sequence=sequence)


def collective_kind(name: str) -> str:
    """Normalize the name of an NCCL kernel, a gloo operation or a PyTorch call."""
    letters = re.sub(r"[^a-z]", "", name.lower())
    return next((x for x in _COLLECTIVE_KINDS if x.replace("_", "") in letters), "collective")


@lru_cache(maxsize=4096)
def _of_inputs(dims: bytes, types: bytes) -> EventArgs:
    shapes, dtype = list[tuple[int, ...]](), ""
    with suppress(ValueError, RecursionError):
        given = msgspec.json.decode(dims, type=list[list[Any]])
        shapes = [tuple(map(_count, each[:8])) for each in given[:4] if each]
        dtype = (msgspec.json.decode(types, type=list[str]) or [""])[0].removeprefix("c10::")
    values = min(math.prod(shapes[0]), _MAX_VALUES) if shapes else 0
    return EventArgs(values * _value_bytes(dtype), shapes=tuple(shapes), dtype=dtype)


def _value_bytes(dtype: str) -> int:
    return next((size for word, size in _VALUE_BYTES.items() if word in dtype.lower()), 4)


def _count(value: Any) -> int:
    return value if isinstance(value, int) and 0 <= value < _MAX_VALUES else 0


class Kind(IntEnum):
    HOST = 0  # an operator, or a `record_function` range
    CALL = 1  # a call into the CUDA or HIP runtime
    KERNEL = 2
    COPY = 3
    OTHER = 4


_KINDS = dict.fromkeys(("", "cpu_op", "operator", "user_annotation", "python_function"), Kind.HOST)
_KINDS |= dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime"), Kind.CALL)
_KINDS |= dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.COPY)
_KINDS |= {"kernel": Kind.KERNEL}


@dataclass
class Trace:
    """One rank's events as columns, sorted by start time, in microseconds since `origin_us`."""

    path: Path
    rank: int
    world_size: int  # 0 if the trace does not record it
    number: int | None  # the number that the file's name ends in
    host: str
    device: str  # the name of the machine's GPUs, if it has any
    origin_us: int
    warnings: list[str]
    names: list[str]
    lanes: list[tuple[Any, Any]]  # the (pid, tid) of each thread and stream
    details: list[EventArgs]
    start: Floats
    end: Floats
    kind: Ints
    name: Ints
    lane: Ints
    detail: Ints
    correlation: Floats  # the profiler's correlation id, which ties a launch to its kernel

    def named(self, pattern: str | re.Pattern[str], kind: Kind | None = None) -> Bools:
        search = re.compile(pattern).search
        found: Bools = np.array([search(name) is not None for name in self.names])[self.name]
        return found if kind is None else found & (self.kind == kind)

    def intervals(self, which: Bools | Ints) -> Intervals:
        return Intervals(self.start[which], self.end[which])

    def shift(self, by_us: float) -> None:
        self.start += by_us
        self.end += by_us


def read_trace(source: InputFile) -> Trace:
    parser, table = Parser(source), _ColumnBuilder()
    for batch in parser.batches():
        table.add([each for each in batch if each.ph == "X" and each.ts is not None])
    if not table.names:
        raise UserError(f"{source.path} is a trace without any timed events.")
    start, header = np.concatenate(table.columns.pop("start")), parser.header
    order, first = start.argsort(kind="stable"), int(start.min())
    columns = {name: np.concatenate(table.columns.pop(name))[order] for name in [*table.columns]}
    start = start[order] - first
    job = _field(header, "distributedInfo", dict[str, Any]())
    named = source.rank_in_name if "rank" in source.path.name.lower() else None
    rank, size = _field(job, "rank", named or 0), _field(job, "world_size", 0)
    devices = _field(header, "deviceProperties", list[Any]())
    return Trace(
        path=source.path,
        rank=rank if 0 <= rank < MAX_DEVICES else 0,
        world_size=size if 0 <= size <= MAX_DEVICES else 0,
        number=source.rank_in_name,
        host=_field(header, "host_name", ""),
        device=_field(devices[0], "name", "") if devices else "",
        origin_us=first + _field(header, "baseTimeNanoseconds", 0) % (1 << 64) // 1000,
        warnings=parser.warnings(),
        names=[*table.names],
        lanes=[*table.lanes],
        details=[*table.details],
        start=start,
        end=start + np.maximum(columns.pop("length"), 0),
        **columns,
    )


def _field(record: Any, key: str, default: T) -> T:
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, type(default)) else default


class _ColumnBuilder:
    def __init__(self) -> None:
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self.names: dict[str, int] = defaultdict(count().__next__)
        self.lanes: dict[tuple[Any, Any], int] = defaultdict(count().__next__)
        self.details: dict[EventArgs, int] = defaultdict(count(1).__next__, {EventArgs(): 0})
        self._is_detailed: dict[str, bool] = {}

    def add(self, events: list[TraceEvent]) -> None:
        kinds = {cat: _KINDS.get(cat.lower(), Kind.OTHER).value for cat in {e.cat for e in events}}
        names, lanes, details, is_detailed = self.names, self.lanes, self.details, self._is_detailed
        for name in {e.name for e in events} - is_detailed.keys():
            is_detailed[name] = DETAILED.search(name) is not None
        details_of = [
            details[detail_of(e.args)] if is_detailed[e.name] and e.args else 0 for e in events
        ]
        columns: dict[str, tuple[Any, list[Any]]] = {
            "start": (np.float64, [e.ts for e in events]),
            "length": (np.float64, [e.dur for e in events]),
            "correlation": (np.float64, [e.args.correlation if e.args else -1 for e in events]),
            "kind": (np.int8, [kinds[e.cat] for e in events]),
            "name": (np.int32, [names[e.name] for e in events]),
            "lane": (np.int32, [lanes[e.pid, e.tid] for e in events]),
            "detail": (np.int32, details_of),
        }
        for name, (dtype, values) in columns.items():
            self.columns[name].append(np.array(values, dtype))
