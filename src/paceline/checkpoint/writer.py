"""Snapshot, plan and write one checkpoint after another."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
from torch import Tensor

from paceline.checkpoint import format
from paceline.checkpoint.chunks import Chunk, raw_bytes
from paceline.checkpoint.fast_tier import FastTier
from paceline.checkpoint.format import Manifest, Record, checksum, frame
from paceline.checkpoint.storage import Blocks, Storage, wrap_errors
from paceline.runtime import cpu
from paceline.runtime.backend import HOST, backend_of, device_of
from paceline.runtime.host_memory import HostBuffers
from paceline.runtime.world import World
from paceline.spec.errors import CheckpointError

_SHARE_OF_FREE_MEMORY = 0.7


class Snapshot:
    """Host buffers for a copy of some tensors, which are kept from one save to the next."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._buffers = HostBuffers(tensors)

    @staticmethod
    def has_room(tensors: Sequence[Tensor], node_size: int) -> bool:
        needed = node_size * sum(each.nbytes for each in tensors)
        return needed < _SHARE_OF_FREE_MEMORY * cpu.free_memory_bytes(node_size)

    def take(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for copy, values in zip(self._buffers.tensors, tensors, strict=True):
            # On the host, torch would start a second thread pool.
            if values.device == HOST and values.is_contiguous():
                np.copyto(np.asarray(raw_bytes(copy)), np.asarray(raw_bytes(values)))
            else:
                copy.copy_(values, non_blocking=True)
        backend_of(device_of(tensors)).synchronize()
        return self._buffers.tensors


class Writer:
    """All ranks call each method together."""

    def __init__(self, storage: Storage, fast_tier: FastTier | None, world: World) -> None:
        self._storage, self._fast_tier, self._world = storage, fast_tier, world
        self._held: list[Chunk] | None = None
        self._contents = _Contents([])
        self.records: list[Record] = []
        """What this rank writes, in order."""

    def plan(self, held: list[Chunk]) -> bool:
        """Plan the writes if any rank's chunks have changed, and return whether they had."""
        world = self._world
        if not any(world.gather(held != self._held)):
            return False
        holdings = world.collect(held)
        plan = world.agree(lambda: plan_records(holdings))
        self._held, self._contents, self.records = held, _Contents(plan), world.scatter(plan)
        return True

    def write(self, step: int, tensors: Sequence[Tensor]) -> list[str]:
        """Write this rank's file from the values of its records, and return their checksums."""
        checksums: list[str] = []

        def blocks() -> Iterator[bytes | memoryview]:
            for record, values in zip(self.records, tensors, strict=True):
                header, trailer = format.frame(record.chunk.dtype, record.chunk.shape)
                framed = (header, raw_bytes(values.cpu().contiguous()), trailer)
                checksums.append(checksum(framed))
                yield from framed

        file = format.data_file(self._world.rank)
        stream: Blocks = blocks()
        if self._fast_tier:
            stream = self._fast_tier.mirrored(step, file, stream)
        with wrap_errors(f"Rank {self._world.rank} could not write {self._storage.name(step)}"):
            self._storage.write(step, file, stream)
        return checksums

    def commit(self, step: int, checksums: list[str], files: Mapping[str, bytes]) -> None:
        everyone = self._world.collect(checksums)
        self._world.agree_on_first(lambda: self._commit(step, [*chain(*everyone)], files))

    def discard(self, step: int) -> None:
        if self._world.rank == 0:
            with suppress(Exception):  # whatever stopped the write may stop this too
                self._storage.remove(step)

    def _commit(self, step: int, checksums: list[str], files: Mapping[str, bytes]) -> None:
        storage, contents = self._storage, self._contents
        metadata = contents.metadata.dump(len(files[format.STATE]))
        files = {**files, format.INDEX: contents.index, format.METADATA: metadata}
        with wrap_errors(f"{storage.name(step)} could not be written"):
            if unseen := contents.sizes.items() - storage.sizes(step).items():
                raise CheckpointError(
                    f"Rank 0 does not see {min(unseen)[0]} in {storage.name(step)}. "
                    "Set checkpoint.dir to a place that all nodes share."
                )
            for name, content in files.items():
                storage.write(step, name, [content])
            sums = {name: checksum([content]) for name, content in files.items()}
            manifest = Manifest(format=format.FORMAT, step=step, files=sums, records=checksums)
            storage.commit(step, manifest.dump())


class _Contents:
    """The index, metadata and file sizes, which depend only on the plan and so are cached."""

    def __init__(self, plan: Sequence[Sequence[Record]]) -> None:
        records = [*chain(*plan)]
        self.index = format.RECORDS.dump_json(records)
        self.metadata = format.TorchMetadata(records)
        self.sizes = format.file_sizes(records)


def plan_records(holdings: Sequence[Sequence[Chunk]]) -> list[list[Record]]:
    """Each rank's records, given its chunks. A replicated chunk goes to the least loaded rank."""
    holders: dict[Chunk, list[int]] = defaultdict(list)
    for rank, chunks in enumerate(holdings):
        for chunk in chunks:
            holders[chunk].append(rank)
    _require_whole(holders)
    records: list[list[Record]] = [[] for _ in holdings]
    ends = [0] * len(holdings)
    for chunk in sorted(holders, key=lambda chunk: (len(holders[chunk]), -chunk.nbytes)):
        rank = min(holders[chunk], key=ends.__getitem__)
        header, trailer = map(len, frame(chunk.dtype, chunk.shape))
        length = header + chunk.nbytes + trailer
        records[rank].append(Record(chunk, rank, ends[rank], header, length))
        ends[rank] += length
    return records


def _require_whole(chunks: Iterable[Chunk]) -> None:
    held: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
    for chunk in chunks:
        held[chunk.name, chunk.dtype, chunk.full_shape] += math.prod(chunk.shape)
    kinds = Counter(name for name, _, _ in held)
    for (name, _, shape), count in held.items():
        if count != math.prod(shape) or kinds[name] > 1:
            raise CheckpointError(f"The ranks' parts of {name} do not make up one tensor.")
