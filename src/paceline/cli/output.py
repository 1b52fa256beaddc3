"""Print results."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.spec.terminal import printable


def is_first_of_job() -> bool:
    """Whether this process is the one to print what all of a job's have found."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def print_json(result: Any) -> None:
    """JSON has no NaN or infinity, so those are null."""
    text = json.dumps(dataclasses.asdict(result), default=str)
    print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """The first column is set left and the others right. One that is all empty is left out."""
    columns = [[name, *(printable(row[name]) for row in rows)] for name in rows[0]]
    columns = [column for column in columns if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for first, *others in zip(*columns, strict=True):
        cells = (cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True))
        print("  ".join([first.ljust(widths[0]), *cells]).rstrip())
