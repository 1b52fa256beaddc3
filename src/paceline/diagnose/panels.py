"""Tables and charts as plain data, which the terminal and the HTML report both render."""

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
    """Whether the table is shown only in the HTML report, and not in the terminal."""
    is_prose: bool = False  # whether the cells hold long text, which is wrapped


@dataclass(frozen=True)
class Lines:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, tuple[ArrayLike, ArrayLike]]
    marks: Sequence[tuple[float, str]] = ()
    shaded: Sequence[tuple[float, float]] = ()  # ranges of the x axis to shade
    points: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    is_from_zero: bool = False
    log_axes: str = ""  # which axes are logarithmic: `x`, `y` or `xy`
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
    ratios: Floats  # slowdown factors of shape (rows, columns), where 1 is normal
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


Panel = Table | Lines | Bars | HeatMap | Gantt
