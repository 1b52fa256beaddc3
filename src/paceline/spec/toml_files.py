"""Read and write the TOML files of users, and word what is wrong with their values."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paceline.spec.errors import UserError
from paceline.spec.text_files import decode

_MAX_FILE_BYTES = 16 << 20


def read_toml(path: Path, kind: str, version: int) -> dict[str, Any]:
    """The content without its `format`, which may be left out."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
        if len(raw) > _MAX_FILE_BYTES:
            raise UserError(f"a {kind} may hold at most {_MAX_FILE_BYTES >> 20} MiB.")
        content = tomllib.loads(decode(raw))
    except OSError as error:
        raise UserError(f"cannot read this {kind}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"not a valid TOML {kind}: {error}") from None
    if (found := content.pop("format", version)) != version:
        raise UserError(f"this has format {found!r}; this Paceline reads format {version}.")
    return content


def write_new(path: Path, text: str) -> None:
    try:
        with path.expanduser().open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UserError(f"{path} exists. Choose a new name; nothing was changed.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from None


def explain(error: ValidationError) -> str:
    first = error.errors()[0]
    depth = 4 if first["loc"][1:2] == ("mixture",) else 2
    place = first["loc"][:depth]
    name = ".".join(map(str, place))
    if first["type"] == "missing":
        return f"{name} is missing."
    # A union of literals fails once for each of its arms.
    needs = dict.fromkeys(
        problem["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        for problem in error.errors()
        if problem["loc"][:depth] == place and problem["input"] == first["input"]
    )
    lead = "should be " if first["msg"].startswith("Input should be ") else "is not valid: "
    return f"{name} = {first['input']!r} {lead}{' or '.join(needs).rstrip('.')}."
