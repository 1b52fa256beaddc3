"""Write a report atomically, and never over a file that is not a report."""

import gzip
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from paceline.diagnose.sources import InputFile
from paceline.spec.errors import UserError

MARK = "Made by Paceline"
"""Text near the top of every report, which shows that the file may be overwritten."""


def require_replaceable(path: Path) -> None:
    if not os.path.lexists(path):
        return
    is_report = path.is_file() and MARK.encode() in InputFile(path).head[:512]
    if not is_report:
        raise UserError(
            f"{path} exists, and is not a report. Choose a new name; nothing was changed."
        )


def write(path: Path, parts: Iterable[str]) -> None:
    require_replaceable(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with gzip.open(partial, "wb", 1) if path.suffix == ".gz" else partial.open("wb") as file:
            for part in parts:
                file.write(part.encode(errors="replace"))
        partial.replace(path)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()
