"""The bytes of a user's file, gzipped or not, within limits."""

import codecs
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO

from paceline.spec.errors import UserError
from paceline.spec.text_files import decode, encoding_of
from paceline.spec.units import gib

MOST_BYTES = 32 << 30
"""Of any one file, unpacked."""

# Recordings shrink 5 to 60 times, and nothing shrinks much more than 1,000 times.
_MOST_EXPANSION, _FREE_BYTES = 250, 32 << 20
_CHUNK_BYTES, _HEAD_BYTES = 1 << 19, 1 << 18
_MOST_LINE_CHARS = 1 << 14
_GZIP, _GZIP_WINDOW = b"\x1f\x8b", zlib.MAX_WBITS | 16
_RANK = re.compile(r"(?i)rank\D?(\d{1,7})(?!\d)|(?<!\d)(\d{1,7})(?:\.[a-z]+)*$")


class Source:
    def __init__(self, path: Path, is_named: bool = True) -> None:
        """It `is_named` if the user gave it, and not just a folder that holds it."""
        self.path, self.is_named = path, is_named
        self.is_cut = False
        """Whether reading has met the end of a gzip stream too early, or damage in it."""

    @cached_property
    def head(self) -> bytes:
        with closing(self._chunks(_HEAD_BYTES)) as chunks:
            head = b""
            while len(head) < _HEAD_BYTES and (chunk := next(chunks, b"")):
                head += chunk
            return head

    @cached_property
    def head_text(self) -> str:
        return decode(self.head, errors="replace")

    @property
    def rank_in_name(self) -> int | None:
        match = _RANK.search(self.path.name)
        return int(match[1] or match[2]) if match else None

    def read(self, most_bytes: int) -> bytes:
        return b"".join(self.chunks(most_bytes))

    def chunks(self, most_bytes: int = MOST_BYTES) -> Iterator[bytes]:
        total, is_too_large = 0, self.path.stat().st_size > most_bytes
        for chunk in self._chunks(_CHUNK_BYTES):
            if is_too_large or (total := total + len(chunk)) > most_bytes:
                raise UserError(f"{self.path} is past the limit of {gib(most_bytes)}.")
            yield chunk

    def texts(self, most_bytes: int = MOST_BYTES) -> Iterator[str]:
        return codecs.iterdecode(self.chunks(most_bytes), encoding_of(self.head), "replace")

    def lines(self) -> Iterator[str]:
        """A progress bar's carriage return ends a line too. Very long ones are cut."""
        rest = ""
        for text in self.texts():
            *lines, rest = (rest + text).replace("\r", "\n").split("\n")
            rest = rest[:_MOST_LINE_CHARS]
            yield from (line[:_MOST_LINE_CHARS] for line in lines if line)
        yield rest

    def _chunks(self, size: int) -> Generator[bytes, None, None]:
        try:
            with self.path.open("rb") as file:
                is_packed = file.peek(2).startswith(_GZIP)
                yield from (
                    self._unpacked(file, size) if is_packed else iter(partial(file.read, size), b"")
                )
        except OSError as error:
            raise UserError(f"{self.path} cannot be read: {error.strerror}.") from None

    def _unpacked(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        """`gzip` would lose the last read of a file that is cut short, and is slower."""
        stream, packed, total = zlib.decompressobj(_GZIP_WINDOW), b"", 0
        while packed := packed + file.read(max(size // 8 - len(packed), 0)) or file.read(size):
            if stream.eof:  # files may be joined, or padded
                if not packed.startswith(_GZIP):
                    return
                stream = zlib.decompressobj(_GZIP_WINDOW)
            try:
                chunk = stream.decompress(packed, size)
            except zlib.error:
                break
            packed = stream.unused_data if stream.eof else stream.unconsumed_tail
            if (total := total + len(chunk)) > _FREE_BYTES + _MOST_EXPANSION * file.tell():
                raise UserError(
                    f"{self.path} unpacks to over {_MOST_EXPANSION} times its size, which is past "
                    "the limit. If it is a real recording, unpack it first."
                )
            yield from filter(None, [chunk])
        self.is_cut = not stream.eof
