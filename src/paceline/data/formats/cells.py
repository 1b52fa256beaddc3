"""Convert a row's values to text, lists or objects. CSV holds lists and objects as text."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from paceline.spec.errors import UserError

_SWITCHES = ("on", "off", "true", "false", "yes", "no", "0", "1", "low", "medium", "high", "none")


class Cell(str):
    """A string from a CSV cell, which may encode a list or an object."""


def is_switch(value: Any) -> bool:
    """Return whether a value is an on/off or effort setting, as in `reasoning: "high"`."""
    return isinstance(value, int) or (isinstance(value, str) and value.strip().lower() in _SWITCHES)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or value != value  # pandas writes NaN for a blank


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, dict | list | bytes):
        raise UserError(f"{name} must be text, and is {value!r:.60}.")
    if is_blank(value):
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_list(value: Any, name: str) -> list[Any]:
    value = [] if is_blank(value) else parsed(value, name)
    if not isinstance(value, list):
        raise UserError(f"{name} must be a list, and is {value!r:.60}.")
    return value


def as_object(value: Any, name: str) -> dict[str, Any]:
    value = {} if is_blank(value) else parsed(value, name)
    if not isinstance(value, dict):
        raise UserError(f"{name} must be an object, and is {value!r:.60}.")
    return value


def parsed(value: Any, name: str) -> Any:
    """Parse a string as JSON, or as a Python literal that pandas wrote. Return others as is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        # NumPy prints a newline in place of a list's comma. A printed string never holds one.
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return json.loads(json.dumps(ast.literal_eval(value.strip().replace("}\n {", "}, {"))))
        raise UserError(f"{name} is text, but not valid JSON: {error}.") from None


def texts_in(value: Any) -> Iterator[str]:
    """Yield every string and number in a nested structure, without the keys."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif not is_blank(value) and not isinstance(value, bool):
            yield str(value).strip()
