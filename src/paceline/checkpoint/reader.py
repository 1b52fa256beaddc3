"""Read any rectangles of a checkpoint's tensors, and check every byte on the way."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint import format
from paceline.checkpoint.chunks import DTYPES, Chunk, Index, LocalShard, raw_bytes
from paceline.checkpoint.fast_tier import FastTier
from paceline.checkpoint.format import Manifest, Record, checksum
from paceline.checkpoint.storage import Storage, wrap_errors
from paceline.runtime.backend import HOST
from paceline.spec.errors import CheckpointError, UserError
from paceline.spec.run.folder import MANIFEST

_READERS = 4  # hide a network's latency


class Damaged(CheckpointError):
    """The stored bytes are corrupt. A store that is merely down raises another error."""


class Checkpoint:
    """One stored checkpoint. Opening it verifies everything but the data files' content."""

    def __init__(self, storage: Storage, step: int) -> None:
        self._number, self.name, self._storage = step, storage.name(step), storage
        with self._reading():
            self._sizes = storage.sizes(step)
        try:
            self._manifest = Manifest.parse(self._whole(MANIFEST), self.name)
        except (ValueError, RecursionError):
            raise self._damaged(f"{MANIFEST} does not match its checksum") from None
        self.step, self.files = self._manifest.step, list(self._manifest.files)
        content = {name: self.file(name) for name in self.files}
        try:
            self.state: dict[str, Any] = format.parse_state(content[format.STATE])
            records = format.RECORDS.validate_json(content[format.INDEX])
            checked = list(zip(records, self._manifest.records, strict=True))
        except (pickle.UnpicklingError, KeyError, ValueError):
            raise self._damaged("its state or index holds more than plain values") from None
        for file, size in format.file_sizes(records).items():
            if (found := self._size(file)) != size:
                raise self._damaged(f"{file} has {found:,} bytes, and should have {size:,}")
        self._records: dict[str, list[tuple[Record, str]]] = defaultdict(list)
        for record, expected in checked:
            self._records[record.chunk.name].append((record, expected))
        self.tensors: dict[str, Chunk] = {record.chunk.name: record.chunk for record in records}
        """A chunk of each tensor, for its `dtype` and `full_shape`."""

    def file(self, name: str) -> bytes:
        content = self._whole(name)
        if checksum([content]) != self._manifest.files[name]:
            raise self._damaged(f"{name} does not match its checksum")
        return content

    def read(self, parts: Sequence[LocalShard], fast_tier: FastTier | None = None) -> None:
        """Fill the parts. If this raises `Damaged`, some of them have been overwritten."""
        wanted: dict[tuple[Record, str], list[tuple[Tensor, Index]]] = defaultdict(list)
        for part in parts:
            for stored, values, index in self._sources(part):
                wanted[stored].append((values, index))
        in_file_order = sorted(wanted, key=lambda stored: (stored[0].writer, stored[0].start))
        with self._reading(), ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(lambda each: self._copy(each, wanted[each], fast_tier), in_file_order))

    def _sources(self, part: LocalShard) -> Iterator[tuple[tuple[Record, str], Tensor, Index]]:
        if part.name not in self.tensors:
            raise UserError(f"The checkpoint {self.name} has no {part.name}.")
        if (shape := self.tensors[part.name].full_shape) != part.full_shape:
            raise UserError(
                f"{part.name} has shape {part.full_shape} here, and {shape} in {self.name}."
            )
        for stored in self._records[part.name]:
            if shared := part.overlap(stored[0].chunk):
                yield stored, part.values[shared[0]], shared[1]

    def _copy(
        self,
        stored: tuple[Record, str],
        targets: Sequence[tuple[Tensor, Index]],
        fast_tier: FastTier | None,
    ) -> None:
        (record, expected), (first, _) = stored, targets[0]
        chunk = record.chunk
        is_alike = (first.shape, first.dtype) == (chunk.shape, DTYPES[chunk.dtype])
        is_direct = is_alike and first.device == HOST and first.is_contiguous()
        values = first if is_direct else torch.empty(chunk.shape, dtype=DTYPES[chunk.dtype])
        frame = memoryview(bytearray(record.length - chunk.nbytes))
        into = (frame[: record.header], raw_bytes(values), frame[record.header :])
        place = (self._number, record.file, record.start, into)
        if not (fast_tier and fast_tier.read(*place) and checksum(into) == expected):
            self._storage.read(*place)
            if checksum(into) != expected:
                raise self._damaged(f"{chunk.name} in {record.file} does not match its checksum")
        if is_direct:
            torch.autograd.graph.increment_version(first)  # as any change in place does
        for target, index in targets[is_direct:]:
            target.copy_(values[index])

    def _whole(self, file: str) -> bytes:
        content = bytearray(self._size(file))
        with self._reading():
            self._storage.read(self._number, file, 0, [memoryview(content)])
        return bytes(content)

    def _size(self, file: str) -> int:
        if file not in self._sizes:
            raise self._damaged(f"{file} is missing")
        return self._sizes[file]

    def _reading(self) -> AbstractContextManager[None]:
        return wrap_errors(f"The checkpoint {self.name} cannot be read")

    def _damaged(self, how: str) -> Damaged:
        return Damaged(f"The checkpoint {self.name} is damaged: {how}.")


def newest_first(storage: Storage) -> list[int]:
    with wrap_errors(f"The checkpoints in {storage.place} cannot be listed"):
        return storage.steps()[::-1]
