"""Read and write the TOML files of users, and word what is wrong with their values."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paceline.spec.errors import UserError
from paceline.spec.text_files import decode, read_bytes, require_format

_MAX_FILE_BYTES = 16 << 20


def read_toml(path: Path, kind: str, version: int) -> dict[str, Any]:
    """The content without its `format`, which may be left out."""
    try:
        content = tomllib.loads(decode(read_bytes(path, _MAX_FILE_BYTES)))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: this is not a valid TOML {kind}: {error}") from None
    require_format(path, content.pop("format", version), version)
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
