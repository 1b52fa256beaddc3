"""Write the HTML report: one self-contained page that needs no network."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

import paceline
from paceline.diagnose.findings import (
    KINDS,
    Bars,
    Diagnosis,
    Gantt,
    HeatMap,
    Recording,
    Table,
    recordings_of,
)
from paceline.report import charts, files

_MAX_FINDINGS, _MAX_RECORDINGS = 40, 32
# The most that a half-width card can hold: characters in a table row, and parts in a bar.
_NARROW_CHARS, _NARROW_PARTS = 68, 7


def write_page(diagnosis: Diagnosis, path: Path) -> None:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    source = (resources.files(__package__) / "page.html.j2").read_text("utf-8")
    recordings = recordings_of(diagnosis)
    parts = environment.from_string(source).generate(
        mark=files.MARK,
        version=paceline.__version__,
        kinds=KINDS,
        findings=diagnosis.findings[:_MAX_FINDINGS],
        warnings=diagnosis.warnings,
        sections=[(each, _cards(each)) for each in recordings[:_MAX_RECORDINGS]],
        is_whole=len(recordings) <= _MAX_RECORDINGS and len(diagnosis.findings) <= _MAX_FINDINGS,
        plotly=get_plotlyjs(),
    )
    files.write(path, parts)


def _cards(recording: Recording) -> Sequence[dict[str, object]]:
    """Lay the panels out as cards. Narrow cards are paired, and an odd one out gets a full row."""
    cards: list[dict[str, object]] = []
    for each in recording.panels:
        card: dict[str, object] = {"title": each.title, "note": each.note.strip()}
        if not isinstance(each, Table):
            has_many_parts = isinstance(each, Bars) and len(each.parts) > _NARROW_PARTS
            is_wide = isinstance(each, Gantt | HeatMap) or has_many_parts
            cards.append(card | {"figure": charts.figure(each), "rows": [], "is_wide": is_wide})
        elif each.rows:
            cards.append(card | _table(each))
    narrow = [card for card in cards if not card["is_wide"]]
    if len(narrow) % 2:
        narrow[-1]["is_wide"] = True
    return cards


def _table(table: Table) -> dict[str, object]:
    """Return a table's card, without its empty columns."""
    rows = table.rows
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    width = sum(2 + max(len(name), *(len(row[name]) for row in rows)) for name in columns)
    return {
        "figure": None,
        "rows": rows,
        "columns": columns,
        "is_prose": table.is_prose,
        "is_wide": width > _NARROW_CHARS,
    }
