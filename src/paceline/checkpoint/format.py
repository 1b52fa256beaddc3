"""The files of a checkpoint. docs/checkpoints.md lists them.

The data files and `.metadata` are torch.distributed.checkpoint's. Since `.metadata` is a pickle,
Paceline only writes it, and reads the same facts from `index.json`.
"""

import io
import json
import pickle
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

import torch
import xxhash
from pydantic import BaseModel, StringConstraints, TypeAdapter
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from paceline.checkpoint.chunks import DTYPES, Chunk
from paceline.runtime.compat import dcp_location
from paceline.spec.errors import UserError

FORMAT = 1

INDEX, STATE, METADATA = "index.json", "state.pt", ".metadata"
WEIGHTS, MOMENTS = "model.", "optimizer.state."
"""What the names of tensors start with."""

# A relative path that cannot climb out of its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^(\.metadata|[^./][^/]*(/[^./][^/]*)*)$")]


class Record(NamedTuple):
    """A chunk as `torch.save` would write it: a header, its raw bytes and a trailer."""

    chunk: Chunk
    writer: int
    start: int
    header: int
    length: int

    @property
    def file(self) -> str:
        return data_file(self.writer)


RECORDS = TypeAdapter(list[Record])


class Manifest(BaseModel):
    format: int
    step: int
    files: dict[FileName, str]
    """The checksum of each file but the data files."""
    records: list[str]
    """The checksum of each record of the index, which together cover the data files."""

    def dump(self) -> bytes:
        return json.dumps(self.model_dump() | {"checksum": self._checksum()}, indent=1).encode()

    @classmethod
    def parse(cls, raw: bytes, place: str) -> "Manifest":
        """Raises `ValueError` if it is damaged."""
        content = json.loads(raw)
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise UserError(
                f"The checkpoint {place} has format {version}, and this Paceline reads up to "
                f"format {FORMAT}. Upgrade Paceline; nothing was changed."
            )
        manifest = cls.model_validate(content)
        if content.get("checksum") != manifest._checksum():
            raise ValueError("wrong checksum")
        return manifest

    def _checksum(self) -> str:
        return checksum([json.dumps(self.model_dump(), sort_keys=True).encode()])


def data_file(writer: int) -> str:
    return f"__{writer}_0.distcp"


def file_sizes(records: Iterable[Record]) -> dict[str, int]:
    return {record.file: record.start + record.length for record in records}


def checksum(blocks: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


@cache
def frame(dtype: str, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """What `torch.save` puts before and after such a tensor's bytes.

    With these, a tensor goes from its memory to the file with no serializing and no copy. The zip's
    own CRC is left unset; `torch.load` does not check it.
    """
    file = _FrameBuffer()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=DTYPES[dtype]), file)
    outline = file.getvalue()
    return outline[: file.gap], outline[file.gap :]


class _FrameBuffer(io.BytesIO):
    """A file that notes where `torch.save` skips the data, and leaves no room for it."""

    gap = 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self.gap = self.tell()
        return self.gap


def dump_state(state: dict[str, Any]) -> bytes:
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def parse_state(raw: bytes) -> dict[str, Any]:
    """Load a state with `weights_only`, so that no code runs."""
    return dict(torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True))


class TorchMetadata:
    """The `.metadata` by which PyTorch's tools find the records, and the state under `state`."""

    def __init__(self, records: Sequence[Record]) -> None:
        tensors: dict[str, dcp.TensorStorageMetadata] = {}
        self._places: dict[MetadataIndex, object] = {}
        for record in records:
            name, dtype, full_shape, offsets, shape = record.chunk
            if name not in tensors:
                kind = TensorProperties(DTYPES[dtype])
                tensors[name] = dcp.TensorStorageMetadata(kind, torch.Size(full_shape), [])
            chunks = tensors[name].chunks
            place = dcp_location(record.file, record.start, record.length)
            self._places[MetadataIndex(name, offsets, len(chunks))] = place
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(shape)))
        paths = {name: _nested(name) for name in (*tensors, "state")}
        entries: dict[str, Any] = {**tensors, "state": dcp.BytesStorageMetadata()}
        self._metadata = dcp.Metadata(entries, paths, self._places, version="1.0.0")

    def dump(self, state_bytes: int) -> bytes:
        self._places[MetadataIndex("state")] = dcp_location(STATE, 0, state_bytes)
        return pickle.dumps(self._metadata)


def _nested(name: str) -> tuple[str, ...]:
    """The keys that lead to a tensor in the usual state dict of a model and its optimizer."""
    if name.startswith(MOMENTS):
        return ("optimizer", "state", *name.removeprefix(MOMENTS).rsplit(".", 1))
    return tuple(name.split(".", 1))


def weight_name(parameter: str) -> str:
    return WEIGHTS + parameter


def moment_name(parameter: str, key: str) -> str:
    return f"{MOMENTS}{parameter}.{key}"
