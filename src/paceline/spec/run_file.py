"""Read and write run settings: defaults, then a TOML file, then overrides."""

import os
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from paceline.spec.errors import UserError, suggest
from paceline.spec.settings import RunSettings

FORMAT = 1
_MAX_FILE_BYTES = 16 << 20

# Each setting's dotted name, with its pydantic field.
FIELDS = {
    f"{section}.{key}": field
    for section, default in RunSettings()
    for key, field in type(default).model_fields.items()
}


def load_settings(
    run_file: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> RunSettings:
    """Settings from an optional TOML file, then from overrides such as `{"optimizer.lr": 1e-4}`."""
    settings = RunSettings()
    if run_file is not None:
        try:
            settings = override(settings, _read(Path(run_file)))
        except UserError as error:
            raise UserError(f"{run_file}: {error}") from None
    overrides = dict(overrides or {})
    if overrides.keys() & {"training.steps", "training.epochs"}:  # replaces the file's length
        overrides = {"training.steps": None, "training.epochs": None} | overrides
    if "model.name" in overrides:  # the file's revision is of the file's model
        overrides = {"model.revision": None} | overrides
    if overrides.keys() & {"parallel.devices", "parallel.layout"}:  # either replaces both
        overrides = {"parallel.devices": None, "parallel.layout": "auto"} | overrides
    return override(settings, overrides)


def override(settings: RunSettings, values: Mapping[str, Any]) -> RunSettings:
    """A copy of `settings` with new values, by dotted name."""
    sections = settings.model_dump()
    for name, value in values.items():
        section, key, *entry = _known(name).split(".", 2)
        if isinstance(value, bool) and not (name in FIELDS and FIELDS[name].annotation is bool):
            raise UserError(f"{name} is not a switch, so it cannot be {str(value).lower()}.")
        if entry:
            sections[section][key][entry[0]] = value
        else:
            sections[section][key] = value
    try:
        return RunSettings.model_validate(sections)
    except ValidationError as error:
        raise UserError(_explain(error)) from None


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split `section.key=value`. The value is TOML, and text needs no quotes."""
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise UserError(f"--set {assignment} must have the form section.key=value.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return name, text
    return name, text if _takes_text(name) and not isinstance(value, str) else value


def dump_settings(settings: RunSettings) -> str:
    return tomli_w.dumps({"format": FORMAT} | settings.model_dump(exclude_none=True))


def _read(path: Path) -> dict[str, Any]:
    """The file's values by dotted name."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
        if len(raw) > _MAX_FILE_BYTES:
            raise UserError(f"a run file may hold at most {_MAX_FILE_BYTES >> 20} MiB.")
        encoding = "utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        content = tomllib.loads(raw.decode(encoding))
    except OSError as error:
        raise UserError(f"cannot read this run file: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"not a valid TOML run file: {error}") from None
    if (version := content.pop("format", FORMAT)) != FORMAT:
        raise UserError(f"this has format {version!r}; this Paceline reads format {FORMAT}.")
    values: dict[str, Any] = {}
    for section, table in content.items():
        if isinstance(table, dict):
            values |= {f"{section}.{key}": value for key, value in table.items()}
        else:
            values[section] = table
    return values


def _known(name: str) -> str:
    if name in FIELDS or name.startswith("data.columns."):
        return name
    section, _, key = name.partition(".")
    same_key = [known for known in FIELDS if known.endswith(f".{key or section}")]
    same_section = [known for known in FIELDS if known.startswith(f"{section}.")]
    hint = f"Did you mean {same_key[0]}?" if same_key else suggest(name, same_section or FIELDS)
    raise UserError(f"unknown setting {name}. {hint}")


def _takes_text(name: str) -> bool:
    if name not in FIELDS:
        return True
    kind = FIELDS[name].annotation
    return kind is str or (isinstance(kind, types.UnionType) and str in typing.get_args(kind))


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    place = first["loc"][:2]
    # A union of literals fails once for each of its arms.
    needs = dict.fromkeys(
        problem["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        for problem in error.errors()
        if problem["loc"][:2] == place and problem["input"] == first["input"]
    )
    lead = "should be " if first["msg"].startswith("Input should be ") else "is not valid: "
    name = ".".join(map(str, place))
    return f"{name} = {first['input']!r} {lead}{' or '.join(needs).rstrip('.')}."
