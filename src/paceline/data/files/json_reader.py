"""Stream JSON Lines, a JSON array, or any sequence of JSON values, one value at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from paceline.data.files.data_file import MAX_ROW_CHARS, LineError

_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # with the BOMs and Ctrl-Zs of concatenated files
_CHAT = re.compile(r'\[\s*\{\s*"(role|from)"', re.IGNORECASE)
_BLOCK_CHARS = 1 << 20
_LONGEST_WORD = 12  # a failure this near the end may be a literal or an escape that was cut


def json_values(text: IO[str]) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each value. A top-level list of rows yields each row."""
    cursor = _Cursor(text)
    while cursor.peek():
        if not cursor.is_at_chat() and cursor.take("["):
            while not cursor.take("]"):
                if not cursor.peek():
                    raise LineError(cursor.line, "the file ends inside a list; is it cut short?")
                yield cursor.line, cursor.value()
                cursor.take(",")
        else:
            yield cursor.line, cursor.value()
        cursor.take(",")


class _Number(float):
    """A float that prints as the file spells it, so that 3.10 does not become 3.1."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def _object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(items)) < len(items):
        for key, value in items:
            if found[key] != value:
                raise ValueError(f"it has the key {key:.40} twice")
    return found


class _Cursor:
    """A position in a text stream, with only the unread part in memory."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._decoder = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_object)
        self._buffer = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def is_at_chat(self) -> bool:
        while len(self._buffer) - self._at < 100 and self._read_more():
            pass
        return bool(_CHAT.match(self._buffer, self._at))

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                near_end = len(self._buffer) - error.pos < _LONGEST_WORD
                unread = self._buffer[self._at : error.pos]
                if (near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                line, column = self.line + unread.count("\n"), len(unread.rpartition("\n")[2]) + 1
                place = f"column {column}" if line == self.line else f"line {line}"
                message = f"{error.msg.removesuffix(' at')} at {place}"
                raise LineError(self.line, f"this row is not valid JSON: {message}.") from None
            except (RecursionError, ValueError) as error:
                raise LineError(self.line, f"this row cannot be read: {error}.") from None
            self._advance(end)
            return value

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_CHARS:
            raise LineError.too_long(self.line)
        # Doubling keeps the repeated parsing of one long value linear.
        block = self._text.read(min(max(_BLOCK_CHARS, held), MAX_ROW_CHARS + 1 - held))
        if block:
            self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)
