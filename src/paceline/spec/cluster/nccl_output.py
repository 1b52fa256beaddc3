"""Read what nccl-tests prints."""

import re
from pathlib import Path
from typing import NamedTuple

from paceline.spec.errors import UserError

# Launchers put a label before each line. After the size, count and type come an operation and a
# root in some tests and versions, and then the time, algbw and busbw.
_ROW = re.compile(
    r"(?:^|[\s:])(\d{1,15})\s+\d{1,15}\s+[a-z]\w{1,12}\s+(?:[a-z]{1,9}\s+)?(?:-?\d{1,6}\s+)?"
    r"(\d[\d.e+]{0,12})\s+(\d{1,6}\.\d\d)\s+(\d{1,6}\.\d\d)\s"
)
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7})\s[^#]{0,60}?\bon\s+(\S+)")


class Row(NamedTuple):
    size: float
    time_us: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float


def read_results(text: str, path: Path) -> tuple[list[Row], dict[str, str]]:
    """The rows, and each rank's host."""
    lines = [" ".join(line[:2000].split()) for line in text.splitlines()]
    try:
        rows = [Row(*map(float, match.groups())) for match in map(_ROW.search, lines) if match]
    except ValueError as error:
        raise UserError(f"{path} has a damaged row: {error}.") from None
    return rows, {match[1]: match[2] for match in map(_RANK.search, lines) if match}
