"""Read CSV and TSV, finding the header and the delimiter by the columns that make sense."""

import csv
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from paceline.data.columns import normalise, recognise, unrecognised
from paceline.data.row import MAX_ROW_CHARS, LineError
from paceline.spec.settings import Role

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50


class Table:
    """The rows of a table, each with the line that it starts on."""

    def __init__(self, text: IO[str], named: Mapping[Role, str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
        lines = _lines(text)
        top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
        above, self._delimiter, self._header = _find_header(top, named)
        self._roles = recognise(self._header, named) or {}
        self._lines = itertools.chain(top[above + 1 :], lines)
        self._header_line = above + 1
        self.title_lines = sum(bool(line.strip(_DELIMITERS + " \n")) for line in top[:above])

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        reader = csv.reader(self._lines, delimiter=self._delimiter, strict=True)
        header = [normalise(name) for name in self._header]
        needed = 1 + max(self._header.index(name) for name in self._roles.values())
        while True:
            line = self._header_line + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                problem = f"this row's quotes do not pair up ({error})."
                raise LineError(line, f'{problem} Inside a quoted cell, write "" for ".') from None
            if cells is None:
                return
            if not any(cell.strip() for cell in cells) or _repeats(cells, header):
                continue
            if len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
                raise LineError(
                    line,
                    f"this row has {len(cells)} cells and the header has {len(header)}. "
                    f"A cell that holds {self._delimiter!r} or a line break needs quotes.",
                )
            # Spaces around a delimiter are layout. Indentation after a line break is content.
            yield line, dict(zip(self._header, (cell.strip(" ") for cell in cells), strict=False))


def _lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise LineError.too_long(number)
        yield line.removesuffix("\x1a")  # the end-of-file mark of old Windows programs


def _find_header(top: Sequence[str], named: Mapping[Role, str]) -> tuple[int, str, list[str]]:
    """How many lines lie above the header, its delimiter, and its cells."""
    widest: tuple[int, list[str]] = (0, [])
    for above, line in enumerate(top):
        splits = [(delimiter, _cells(line, delimiter)) for delimiter in _DELIMITERS]
        for delimiter, cells in sorted(splits, key=lambda split: -len(split[1])):
            if roles := recognise(cells, named):
                names = [normalise(cell) for cell in cells]
                if twice := [name for name in roles.values() if names.count(normalise(name)) > 1]:
                    raise LineError(above + 1, f"two columns are named {twice[0]}.")
                return above, delimiter, cells
            filled = [cell for cell in cells if cell.strip()]
            if len(widest[1]) < min(len(filled), 2):
                widest = above, filled
    raise LineError(widest[0] + 1, str(unrecognised(widest[1], named)))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _repeats(cells: Sequence[str], header: Sequence[str]) -> bool:
    """Whether this is the header again, as where two files were joined."""
    return len(cells) == len(header) and all(
        len(cell) < 200 and normalise(cell) == name
        for cell, name in zip(cells, header, strict=True)
    )
