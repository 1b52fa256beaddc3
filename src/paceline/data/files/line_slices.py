"""Cut a file of JSON lines into slices that can be read apart."""

import io
import json
import os
from typing import IO, Any

_SEAM, _BLOCK_BYTES = b"\n{", 1 << 16


def has_a_row_on_each_line(file: IO[bytes]) -> bool:
    """Judged by the first, which must be plain UTF-8."""
    try:
        return isinstance(json.loads(file.readline(1 << 26).decode("utf-8-sig")), dict)
    except (ValueError, RecursionError):
        return False


def slice_of_lines(file: IO[bytes], number: int, count: int) -> IO[bytes]:
    return io.BufferedReader(
        _Slice(file, _start(file, number, count), _start(file, number + 1, count))
    )


def lines_before(file: IO[bytes], number: int, count: int) -> int:
    before = _Slice(file, 0, _start(file, number, count))
    return sum(block.count(b"\n") for block in iter(lambda: before.read(1 << 20), b""))


def _start(file: IO[bytes], number: int, count: int) -> int:
    """That of the first row after an even cut."""
    size = file.seek(0, os.SEEK_END)
    for place in range(size * number // count, size if number else 0, _BLOCK_BYTES):
        file.seek(place)
        if (found := file.read(_BLOCK_BYTES + 1).find(_SEAM)) >= 0:
            return place + found + 1
    return size if number else 0


class _Slice(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, stop: int) -> None:
        self._file, self._start, self._stop = file, start, stop
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        base = (self._start, self._file.tell(), self._stop)[whence]
        return self._file.seek(base + offset) - self._start

    def readinto(self, buffer: Any, /) -> int:
        block = self._file.read(max(min(len(buffer), self._stop - self._file.tell()), 0))
        buffer[: len(block)] = block
        return len(block)
