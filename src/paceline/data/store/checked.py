"""Files of numbers that are fetched in large pieces, each checked as it is first needed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from paceline.spec.errors import UserError

_PIECE_BYTES = 2 << 20

Mapper = Callable[[Path, str], NDArray[np.integer]]
"""`map_file` behind a cache. Each map holds a file descriptor, so not all can be kept."""


class Damaged(UserError):
    def __init__(self, path: Path, how: str) -> None:
        super().__init__(
            f"{path} is damaged: {how}. Delete {path.parent}, and its tokens are made again: "
            "by `paceline prepare` if that made them, and otherwise by the run."
        )
        self.path = path


def seal(folder: Path) -> str:
    """Put each file's checksums beside it, make all durable, and give a digest of the whole."""
    digest = xxhash.xxh3_64()
    for path in sorted(folder.iterdir()):
        with path.open("r+b") as file, _sums_of(path).open("wb") as sums:
            while piece := file.read(_PIECE_BYTES):
                digest.update(piece)
                sums.write(xxhash.xxh3_64_digest(piece))
            sums.flush()
            os.fsync(file.fileno())
            os.fsync(sums.fileno())
    return digest.hexdigest()


def map_file(path: Path, dtype: str) -> NDArray[np.integer]:
    with _named_errors(path):
        return np.asarray(np.memmap(path, dtype, "r"))


class CheckedArray:
    """It is mapped, so a node's ranks share what any of them has fetched."""

    def __init__(self, path: Path, dtype: str, length: int, mapper: Mapper) -> None:
        width = np.dtype(dtype).itemsize
        with _named_errors(path):
            if (found := path.stat().st_size) != length * width:
                raise Damaged(path, f"it has {found:,} bytes, and should have {length * width:,}")
            self._sums = _sums_of(path).read_bytes()
        self._path = path
        self._each = _PIECE_BYTES // width
        self._values = partial(mapper, path, dtype)
        self._checked: set[int] = set()

    def __getitem__(self, span: slice) -> NDArray[np.integer]:
        start, stop, _ = span.indices(len(values := self._values()))
        for piece in range(start // self._each, -(-stop // self._each)):
            if piece not in self._checked:
                self._fetch(piece)
        return values[span]

    def _fetch(self, piece: int) -> None:
        """By one read, where the map would take a page at a time and hold other threads up."""
        with _named_errors(self._path), self._path.open("rb") as file:
            file.seek(piece * _PIECE_BYTES)
            found = xxhash.xxh3_64_digest(file.read(_PIECE_BYTES))
        if found != self._sums[8 * piece : 8 * piece + 8]:
            raise Damaged(self._path, "it does not match its checksum")
        self._checked.add(piece)


@contextmanager
def _named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise Damaged(Path(error.filename), "it is missing") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _sums_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sums")
