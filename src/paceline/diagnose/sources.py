"""Read untrusted files within size limits: bytes, text, or a pickle of plain data."""

import codecs
import pickle
import pickletools
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

from paceline.spec.errors import UserError
from paceline.spec.text_files import decode, encoding_of
from paceline.spec.units import gib

MAX_BYTES = 32 << 30
"""The limit on any one file, after decompression."""

# Real recordings compress 5 to 60 times, and gzip manages little more than 1,000 times.
_MAX_EXPANSION, _FREE_BYTES = 250, 32 << 20
_CHUNK_BYTES, _HEAD_BYTES = 1 << 19, 1 << 18
_MAX_LINE_CHARS = 1 << 14
_GZIP, _GZIP_WINDOW = b"\x1f\x8b", zlib.MAX_WBITS | 16
_RANK = re.compile(r"(?i)rank\D?(\d{1,7})(?!\d)|(?<!\d)(\d{1,7})(?:\.[a-z]+)*$")
_MAX_PICKLE_BYTES = 2 << 30

# The opcodes that write numbers, text and containers under pickle protocols 2 to 5.
_DATA_OPCODES = (
    "PROTO FRAME MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 BINFLOAT EMPTY_LIST APPEND "
    "APPENDS EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_DICT SETITEM SETITEMS EMPTY_SET ADDITEMS "
    "MEMOIZE BINPUT BINGET LONG_BINGET"
)
_LENGTH_BYTES = {"LONG1": 1, "SHORT_BINUNICODE": 1, "SHORT_BINBYTES": 1}
_LENGTH_BYTES |= {"BINUNICODE": 4, "BINBYTES": 4}
_CODE_OPCODES = ("GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID")
_OPCODES = {ord(each.code): each for each in pickletools.opcodes}


class InputFile:
    """An input file, which is decompressed on the fly if it is gzipped."""

    def __init__(self, path: Path, is_named: bool = True) -> None:
        self.path = path
        self.is_named = is_named  # by the user, and not just found in a folder
        self.is_truncated = False  # whether a read has found the gzip stream truncated or damaged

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

    def chunks(self, most_bytes: int = MAX_BYTES) -> Iterator[bytes]:
        total, is_too_large = 0, self.path.stat().st_size > most_bytes
        for chunk in self._chunks(_CHUNK_BYTES):
            if is_too_large or (total := total + len(chunk)) > most_bytes:
                raise UserError(f"{self.path} is past the limit of {gib(most_bytes)}.")
            yield chunk

    def texts(self, most_bytes: int = MAX_BYTES) -> Iterator[str]:
        return codecs.iterdecode(self.chunks(most_bytes), encoding_of(self.head), "replace")

    def lines(self) -> Iterator[str]:
        """Yield the lines, truncating very long ones. A progress bar's `\\r` ends a line too."""
        rest = ""
        for text in self.texts():
            *lines, rest = (rest + text).replace("\r", "\n").split("\n")
            rest = rest[:_MAX_LINE_CHARS]
            yield from (line[:_MAX_LINE_CHARS] for line in lines if line)
        yield rest

    def _chunks(self, size: int) -> Generator[bytes, None, None]:
        try:
            with self.path.open("rb") as file:
                is_packed = file.peek(2).startswith(_GZIP)
                plain = iter(partial(file.read, size), b"")
                yield from self._unpacked(file, size) if is_packed else plain
        except OSError as error:
            raise UserError(f"{self.path} cannot be read: {error.strerror}.") from None

    def _unpacked(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        """Decompress with zlib. `gzip` is slower, and loses the last read of a truncated file."""
        stream, packed, total = zlib.decompressobj(_GZIP_WINDOW), b"", 0
        while packed := packed + file.read(max(size // 8 - len(packed), 0)) or file.read(size):
            if stream.eof:  # gzip files may be concatenated, or padded
                if not packed.startswith(_GZIP):
                    return
                stream = zlib.decompressobj(_GZIP_WINDOW)
            try:
                chunk = stream.decompress(packed, size)
            except zlib.error:
                break
            packed = stream.unused_data if stream.eof else stream.unconsumed_tail
            if (total := total + len(chunk)) > _FREE_BYTES + _MAX_EXPANSION * file.tell():
                raise UserError(
                    f"{self.path} unpacks to over {_MAX_EXPANSION} times its size, which is past "
                    "the limit. If it is a real recording, unpack it first."
                )
            yield from filter(None, [chunk])
        self.is_truncated = not stream.eof


def _plain_run() -> re.Pattern[bytes]:
    """Match any run of fixed-length data opcodes. A regex is 20 times faster than a loop."""
    by_length: dict[int, bytes] = {}
    for code, each in _OPCODES.items():
        if each.name in _DATA_OPCODES.split():
            length = each.arg.n if each.arg else 0
            by_length[length] = by_length.get(length, b"") + re.escape(bytes([code]))
    choices = (b"[%s].{%d}" % (codes, length) for length, codes in by_length.items())
    return re.compile(b"(?:%s)*+" % b"|".join(choices), re.DOTALL)


def load_pickle(source: InputFile) -> Any:
    """Unpickle a file that holds only plain data. One that names code is refused."""
    raw = source.read(_MAX_PICKLE_BYTES)
    _require_data(raw, source)
    try:
        return pickle.loads(raw)
    except (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(f"{source.path} is a damaged pickle: {error}.") from None
    except (EOFError, OverflowError, MemoryError):
        raise UserError(f"{source.path} is a damaged pickle.") from None


def _require_data(raw: bytes, source: InputFile) -> None:
    """Check every opcode first, since an unpickler allocates memory for any memo index it sees."""
    plain, offset = _plain_run(), 0
    while (match := plain.match(raw, offset)) and (offset := match.end()) < len(raw):
        name = _OPCODES[raw[offset]].name if raw[offset] in _OPCODES else ""
        if name == "STOP":
            return
        if name in _CODE_OPCODES:
            raise UserError(f"{source.path} is a pickle that names code, so it is refused.")
        width = _LENGTH_BYTES.get(name, 4)
        number = int.from_bytes(raw[offset + 1 : offset + 1 + width], "little")
        if name not in _LENGTH_BYTES and not (name == "LONG_BINPUT" and number <= offset):
            break
        offset += 1 + width + number * (name in _LENGTH_BYTES)
    raise UserError(f"{source.path} is a pickle that is cut short or damaged.")
