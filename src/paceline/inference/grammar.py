"""Constrain a completion to a JSON schema, with llguidance."""

import json
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from paceline.inference.options import BadRequest

_MOST_SCHEMA_CHARS = 1 << 18
# llguidance recurses along references and properties, and a usual stack ends at some 1,500 of them.
_STACK_BYTES = 512 << 20
# Given free whitespace, a small model may never get past it.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_starting = threading.Lock()


class Grammar:
    """The schema matcher's state for one completion."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._size)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def take(self, token: int) -> str | None:
        """Consume a token. Return an error message if the schema cannot be followed."""
        self._matcher.consume_token(token)
        return self._matcher.get_error().partition("\n")[0] or None


def compile_schema(
    schema: Mapping[str, Any], guide: LLTokenizer, special: Collection[str], size: int
) -> Grammar:
    with ThreadPoolExecutor(1) as pool:
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = pool.submit(_compile, schema, guide, special)
            finally:
                threading.stack_size(usual)
        try:
            return Grammar(compiled.result(), size)
        except (ValueError, TypeError, RecursionError) as error:
            message = f"The JSON schema cannot be used: {error}."
            raise BadRequest(message, "response_format") from None


def _compile(schema: Mapping[str, Any], guide: LLTokenizer, special: Collection[str]) -> LLMatcher:
    text = json.dumps({"x-guidance": _JSON_STYLE, **schema}, allow_nan=False)
    if len(text) > _MOST_SCHEMA_CHARS:
        raise ValueError(f"it is past the limit of {_MOST_SCHEMA_CHARS:,} characters")
    # Text that a schema forces is tokenized whole, which would make a special token of its name.
    options = json.dumps({"no_forcing": any(each in text for each in special)})
    matcher = LLMatcher(guide, f"%llguidance {options}\nstart: %json {text}", log_level=0)
    # A schema that nothing can meet shows it only in what it forces, or in the mask after that.
    trial = matcher.deep_copy()
    trial.consume_tokens(trial.compute_ff_tokens())
    trial.compute_bitmask()
    if trial.is_error():
        raise ValueError(trial.get_error().partition("\n")[0])
    return matcher
