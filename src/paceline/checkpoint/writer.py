"""Write one checkpoint after another. All ranks call each method together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from torch import Tensor

from paceline.checkpoint import format
from paceline.checkpoint.chunks import Chunk, raw_bytes
from paceline.checkpoint.fast_tier import FastTier
from paceline.checkpoint.format import Manifest, Record, checksum
from paceline.checkpoint.plan import plan_records
from paceline.checkpoint.storage import Blocks, Storage, wrap_errors
from paceline.runtime.world import World
from paceline.spec.errors import CheckpointError


class Writer:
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
