"""Parse a trace's JSON a chunk at a time, salvaging what it can from a damaged file."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any

import msgspec

from paceline.diagnose.sources import InputFile
from paceline.spec.errors import UserError
from paceline.spec.units import counted, gib

_MAX_EVENT_BYTES, _NEAR_BYTES = 64 << 20, 1 << 14
_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[')
_BETWEEN = re.compile(rb'\}\s*,\s*(?=\{(?:\s*"args"|[^{}]{0,4000}?"ph")\s*:)')
_CLOSING = re.compile(rb"(?:\A|(?<=\}))\s*,?\s*\]")
_ESCAPE = re.compile(rb'(\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})|\\')
_BLANKED = bytes.maketrans(bytes(range(32)), b" " * 32)

_Time = Annotated[float, msgspec.Meta(ge=-1e19, le=1e19)]


class RawArgs(msgspec.Struct, gc=False):
    correlation: float = -1
    dims: msgspec.Raw = msgspec.field(default=msgspec.Raw(b""), name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=msgspec.Raw(b""), name="Input type")
    collective: Any = msgspec.field(default=None, name="Collective name")
    sent: Any = msgspec.field(default=None, name="In msg nelems")
    received: Any = msgspec.field(default=None, name="Out msg nelems")
    dtype: Any = None
    group: Any = msgspec.field(default=None, name="Process Group Name")
    group_size: Any = msgspec.field(default=None, name="Group size")
    source: Any = msgspec.field(default=None, name="Src Rank")
    target: Any = msgspec.field(default=None, name="Dst Rank")
    sequence: Any = msgspec.field(default=None, name="Seq")


class TraceEvent(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: _Time | None = None
    dur: _Time = 0
    args: RawArgs | None = None


_EVENTS = msgspec.json.Decoder(list[TraceEvent], strict=False)
# Text that is not UTF-8 is a UnicodeDecodeError, which like msgspec's own errors is a ValueError.
_UNREADABLE = (ValueError, RecursionError)


class Parser:
    def __init__(self, source: InputFile) -> None:
        self._source = source
        self.header: dict[str, Any] = {}
        """Every top-level field but the events. It is complete once they have been read."""
        self._repaired = self._lost = 0
        self._tail: bytes | None = None

    def batches(self) -> Iterator[list[TraceEvent]]:
        chunks = self._chunks()
        pending = b""
        for chunk in chain([self._open(chunks)], chunks):
            if self._tail is not None:
                self._tail = self._bounded(self._tail + chunk)
                continue
            pending = self._bounded(pending + chunk)
            if cut := _last_break(pending, len(chunk)):
                yield self._events(pending[: cut.start() + 1])
                pending = pending[cut.end() :]
                if self._tail is not None:
                    self._tail, pending = self._tail + b"," + pending, b""
        if self._tail is None:
            yield self._one_by_one(pending)
        if self._tail is not None:
            self._note(b"{" + self._tail.lstrip().removeprefix(b","))

    def warnings(self) -> list[str]:
        path, has_no_end = self._source.path, self._tail is None
        lost, is_truncated = self._lost - has_no_end, has_no_end or self._source.is_truncated
        notes = {
            f"{path} is cut short, and was read as far as it goes.": is_truncated,
            f"{path} has invalid escapes or characters in {counted(self._repaired, 'event')}, "
            "which were mended.": self._repaired,
            f"{path} has {counted(lost, 'damaged event')}, which were left out.": lost > 0,
        }
        return [note for note, holds in notes.items() if holds]

    def _chunks(self) -> Iterator[bytes]:
        if self._source.head.startswith((b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf")):
            return (text.encode() for text in self._source.texts())
        return self._source.chunks()

    def _open(self, chunks: Iterator[bytes]) -> bytes:
        """Parse the header before `traceEvents`, and return the rest of that chunk."""
        head = b""
        for chunk in chunks:
            head = self._bounded(head + chunk)
            if opening := _OPENING.search(head, max(len(head) - len(chunk) - 256, 0)):
                self._note(head[: opening.end()] + b"]}")
                return head[opening.end() :]
        raise UserError(f"{self._source.path} looks like a trace, but has no traceEvents.")

    def _events(self, raw: bytes) -> list[TraceEvent]:
        try:
            return _EVENTS.decode(b"[" + raw + b"]")
        except _UNREADABLE:
            return self._one_by_one(raw)

    def _one_by_one(self, raw: bytes) -> list[TraceEvent]:
        *closed, last = _BETWEEN.split(raw)
        events, pieces = [], [*(each + b"}" for each in closed), last]
        for index, piece in enumerate(pieces):
            if (found := self._salvage(piece)) is not None:
                events += found
                continue
            for closing, _ in zip(_CLOSING.finditer(piece), range(8), strict=False):
                if (found := self._salvage(piece[: closing.start()])) is not None:
                    self._tail = b",".join([piece[closing.end() :], *pieces[index + 1 :]])
                    return events + found
            self._lost += 1
        return events

    def _salvage(self, piece: bytes) -> list[TraceEvent] | None:
        with suppress(*_UNREADABLE):
            return _EVENTS.decode(b"[" + piece + b"]")
        with suppress(*_UNREADABLE):
            events = _EVENTS.decode(b"[" + _repaired(piece) + b"]")
            self._repaired += 1
            return events
        return None

    def _note(self, raw: bytes) -> None:
        with suppress(*_UNREADABLE):
            self.header |= msgspec.json.decode(_repaired(raw), type=dict[str, Any])

    def _bounded(self, raw: bytes) -> bytes:
        if len(raw) > _MAX_EVENT_BYTES:
            limit = gib(_MAX_EVENT_BYTES)
            raise UserError(f"{self._source.path} goes on for over {limit} without an event.")
        return raw


def _last_break(raw: bytes, new_bytes: int) -> re.Match[bytes] | None:
    for back in (_NEAR_BYTES, _NEAR_BYTES + new_bytes):
        if breaks := list(_BETWEEN.finditer(raw, max(len(raw) - back, 0))):
            return breaks[-1]
    return None


def _repaired(raw: bytes) -> bytes:
    """Repair invalid JSON. Kineto does not escape backslashes or other bytes in names."""
    text = raw.decode(errors="replace").encode().translate(_BLANKED)
    return _ESCAPE.sub(lambda match: match[1] or rb"\\", text)
