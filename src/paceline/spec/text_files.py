"""Read a small text file of a user's, whole."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from paceline.spec.errors import UserError

_MAX_FILE_BYTES = 64 << 20


def read_text(path: Path, errors: str = "replace") -> str:
    """By default for tables and logs, in which a stray byte does no harm."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > _MAX_FILE_BYTES:
        raise UserError(f"{path} is past the limit of {_MAX_FILE_BYTES >> 20} MiB.")
    try:
        return decode(raw, errors)
    except UnicodeDecodeError as error:
        line = 1 + raw.count(b"\n", 0, error.start)
        raise UserError(f"{path}:{line}: this is not UTF-8. Save the file as that.") from None


def decode(raw: bytes, errors: str = "strict") -> str:
    """As UTF-8, unless a byte-order mark says otherwise."""
    is_wide = raw.startswith((b"\xff\xfe", b"\xfe\xff"))
    return raw.decode("utf-16" if is_wide else "utf-8-sig", errors)


def find_header(text: str, column: str) -> re.Match[str] | None:
    """The first line near the top in which this pattern is found."""
    return re.search(rf"(?im)(?:^|(?<=\r))[^\r\n]{{0,9999}}?(?:{column})[^\r\n]*", text[: 1 << 16])


def table_rows(
    text: str, header: re.Match[str], path: Path
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells under names such as `step_time`."""
    above = len(text[: header.start()].splitlines())
    delimiter = max(",;\t|", key=header[0].count)
    reader = csv.reader(io.StringIO(text[header.start() :], newline=""), delimiter=delimiter)
    try:
        names = ["_".join(name.strip(' "').lower().split()) for name in next(reader)]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f"{path}, line {above + 1}: the column {twice[0]} is there twice.")
        for cells in reader:
            line, cells = above + reader.line_num, [cell.strip() for cell in cells]
            if any(cells[len(names) :]):
                raise UserError(f"{path}, line {line}: there are more cells than columns.")
            if any(cells):
                yield line, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise UserError(f"{path}, line {above + reader.line_num}: {error}.") from None
