"""Tables and charts as plain data, which the terminal and the page each show in their own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numpy.typing import ArrayLike

from paceline.diagnose.arrays import Floats


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Mapping[str, str]]
    note: str = ""
    is_detail: bool = False
    """Left out in the terminal."""
    is_prose: bool = False
    """Whether its cells are long text, which is wrapped."""


@dataclass(frozen=True)
class Lines:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, tuple[ArrayLike, ArrayLike]]
    marks: Sequence[tuple[float, str]] = ()
    stretches: Sequence[tuple[float, float]] = ()
    """Of the x axis, to be shaded."""
    points: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    is_from_zero: bool = False
    log_axes: str = ""
    """`x`, `y` or `xy`."""
    note: str = ""


@dataclass(frozen=True)
class Bars:
    title: str
    unit: str
    rows: Sequence[str]
    parts: Mapping[str, Sequence[float]]
    note: str = ""


@dataclass(frozen=True)
class HeatMap:
    title: str
    columns: Sequence[int]
    rows: Sequence[str]
    ratios: Floats
    """(rows, columns), where 1 is usual."""
    note: str = ""


class Span(NamedTuple):
    row: str
    start_ms: float
    end_ms: float
    kind: str
    label: str = ""


@dataclass(frozen=True)
class Gantt:
    title: str
    spans: Sequence[Span]
    note: str = ""


Exhibit = Table | Lines | Bars | HeatMap | Gantt
