"""One rank's trace, as columns."""

import re
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from paceline.diagnose.arrays import Bools, Cover, Floats, Ints
from paceline.diagnose.sources import Source
from paceline.diagnose.traces.details import DETAILED, Detail, detail_of
from paceline.diagnose.traces.parsing import Event, Parser
from paceline.spec.cluster.layout import MAX_DEVICES
from paceline.spec.errors import UserError

T = TypeVar("T")


class Kind(IntEnum):
    HOST = 0
    """An operator, or a range that the program has named."""
    CALL = 1
    """Into CUDA or HIP."""
    KERNEL = 2
    COPY = 3
    OTHER = 4


_KINDS = dict.fromkeys(("", "cpu_op", "operator", "user_annotation", "python_function"), Kind.HOST)
_KINDS |= dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime"), Kind.CALL)
_KINDS |= dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.COPY)
_KINDS |= {"kernel": Kind.KERNEL}


@dataclass
class Trace:
    """Its events are in the order of their starts, in microseconds since `origin_us`."""

    path: Path
    rank: int
    world_size: int
    """0 if it does not say."""
    number: int | None
    """That its name ends in."""
    host: str
    device: str
    """The name of the machine's GPUs, if it has any."""
    origin_us: int
    warnings: list[str]
    names: list[str]
    lanes: list[tuple[Any, Any]]
    """Threads and streams."""
    details: list[Detail]
    start: Floats
    end: Floats
    kind: Ints
    name: Ints
    lane: Ints
    detail: Ints
    correlation: Floats
    """Ties a call to what it launched."""

    def named(self, pattern: str | re.Pattern[str], kind: Kind | None = None) -> Bools:
        search = re.compile(pattern).search
        found: Bools = np.array([search(name) is not None for name in self.names])[self.name]
        return found if kind is None else found & (self.kind == kind)

    def cover(self, which: Bools | Ints) -> Cover:
        return Cover(self.start[which], self.end[which])

    def shift(self, by_us: float) -> None:
        self.start += by_us
        self.end += by_us


def read_trace(source: Source) -> Trace:
    parser, table = Parser(source), _Table()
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


class _Table:
    def __init__(self) -> None:
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self.names: dict[str, int] = defaultdict(count().__next__)
        self.lanes: dict[tuple[Any, Any], int] = defaultdict(count().__next__)
        self.details: dict[Detail, int] = defaultdict(count(1).__next__, {Detail(): 0})
        self._is_detailed: dict[str, bool] = {}

    def add(self, events: list[Event]) -> None:
        kinds = {cat: _KINDS.get(cat.lower(), Kind.OTHER).value for cat in {e.cat for e in events}}
        names, lanes, details, is_detailed = self.names, self.lanes, self.details, self._is_detailed
        for name in {e.name for e in events} - is_detailed.keys():
            is_detailed[name] = DETAILED.search(name) is not None
        columns: dict[str, tuple[Any, list[Any]]] = {
            "start": (np.float64, [e.ts for e in events]),
            "length": (np.float64, [e.dur for e in events]),
            "correlation": (np.float64, [e.args.correlation if e.args else -1 for e in events]),
            "kind": (np.int8, [kinds[e.cat] for e in events]),
            "name": (np.int32, [names[e.name] for e in events]),
            "lane": (np.int32, [lanes[e.pid, e.tid] for e in events]),
            "detail": (
                np.int32,
                [
                    details[detail_of(e.args)] if is_detailed[e.name] and e.args else 0
                    for e in events
                ],
            ),
        }
        for name, (dtype, values) in columns.items():
            self.columns[name].append(np.array(values, dtype))
