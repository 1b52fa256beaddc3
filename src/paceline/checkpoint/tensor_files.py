"""Write safetensors files a tensor at a time. The library's writer wants them all in memory."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from paceline.checkpoint.chunks import raw_bytes
from paceline.model.stored_tensors import STORED_DTYPES

MAX_FILE_BYTES = 5_000_000_000
_DTYPE_NAMES = {dtype: name for name, dtype in STORED_DTYPES.items()}

Shapes = Mapping[str, tuple[int, ...]]
Dtypes = Mapping[str, torch.dtype]


def write_sharded(folder: Path, shapes: Shapes, tensors: Iterator[Tensor], dtypes: Dtypes) -> None:
    """Write `model.safetensors`, or numbered files and their index, as transformers does."""
    groups: list[dict[str, tuple[int, ...]]] = [{}]
    held = total = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * dtypes[name].itemsize
        if held and held + size > MAX_FILE_BYTES:
            groups.append({})
            held = 0
        groups[-1][name] = shape
        held, total = held + size, total + size
    if len(groups) == 1:
        write_file(folder / "model.safetensors", shapes, tensors, dtypes)
        return
    files: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        write_file(folder / file, group, tensors, dtypes)
        files |= dict.fromkeys(group, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_file(
    path: Path,
    shapes: Shapes,
    tensors: Iterator[Tensor],
    dtypes: Dtypes,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Take one tensor for each of `shapes`. The format is a length, a JSON header and the data."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * dtypes[name].itemsize
        dtype = _DTYPE_NAMES[dtypes[name]]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # aligns the data
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in shapes:
            file.write(raw_bytes(next(tensors).to(dtypes[name]).reshape(-1).contiguous()))
        file.flush()
        os.fsync(file.fileno())
