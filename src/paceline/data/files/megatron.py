"""Read a Megatron-LM indexed data set: NAME.idx and NAME.bin."""

import struct
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from paceline.data.files.data_file import DataFile
from paceline.spec.errors import UserError

# The magic, the version, the dtype code, the number of sequences, and of documents plus one. Then
# come each sequence's length and byte offset, and each document's first sequence.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BATCH_SIZE = 1 << 16


def read_sequences(file: DataFile) -> Iterator[tuple[NDArray[np.int64], bool]]:
    """Yield (token ids, whether a document ends there) for each sequence in the file's slice."""
    with file.open_raw() as index, (ids := file.beside(".bin")).open_raw() as content:
        header = index.read(_HEADER.size).ljust(_HEADER.size)
        mark, version, code, sequences, bounds = _HEADER.unpack(header)
        if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _TYPES:
            raise UserError(f"{file} is not an index of token ids, as Megatron-LM writes one.")
        (number, count), dtype = file.share, np.dtype(_TYPES[code])
        first, last = ((bounds - 1) * each // count for each in (number, number + 1))

        def column(skipped: int, kind: str, start: int, stop: int) -> list[int]:
            """Read from an index column. `skipped` is the earlier columns' bytes per sequence."""
            place = _HEADER.size + skipped * sequences + start * np.dtype(kind).itemsize
            values: list[int] = _array(file, index, place, stop - start, np.dtype(kind)).tolist()
            return values

        for top in range(first, last, _BATCH_SIZE):
            starts = column(12, "<i8", top, min(top + _BATCH_SIZE, last) + 1)
            lengths = column(0, "<i4", starts[0], starts[-1])
            places, ends = column(4, "<i8", starts[0], starts[-1]), set(starts)
            spans = zip(lengths, places, strict=True)
            for after, (length, place) in enumerate(spans, starts[0] + 1):
                yield _array(ids, content, place, length, dtype), after in ends


def _array(
    file: DataFile, stream: IO[bytes], place: int, count: int, dtype: np.dtype[np.integer]
) -> NDArray[np.int64]:
    raw = b""
    if 0 <= place < 1 << 62 and 0 <= count < 1 << 31:
        stream.seek(place)
        raw = stream.read(count * dtype.itemsize)
    if len(raw) != count * dtype.itemsize:
        raise UserError(f"{file} is cut short or damaged.")
    return np.frombuffer(raw, dtype).astype(np.int64)
