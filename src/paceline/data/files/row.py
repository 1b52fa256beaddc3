"""What every reader gives: a row's fields, and where it was found."""

from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

MAX_ROW_CHARS = 64 << 20


class Row(NamedTuple):
    place: str
    """Such as `chat.jsonl:12`."""
    fields: Mapping[str, Any]


class LineError(Exception):
    """A fault at a line of a stream, raised by a reader that does not know the file's name."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"{line}: {problem}")

    @classmethod
    def too_long(cls, line: int) -> "LineError":
        return cls(line, f"this row is past the limit of {MAX_ROW_CHARS >> 20} million characters.")


def bounded_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise LineError.too_long(number)
        yield line.removesuffix("\x1a")  # the end-of-file mark of old Windows programs
