"""Write a report whole, and never over a file of another kind."""

import gzip
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from paceline.diagnose.sources import Source
from paceline.spec.errors import UserError

MARK = "Made by Paceline"
"""Near the top of each, so that it may be replaced."""


def require_replaceable(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_file() and MARK.encode() in Source(path).head[:512]):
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
