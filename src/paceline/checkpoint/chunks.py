"""Describe a rank's tensors as rectangles of whole tensors, independently of any layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MAX_CHUNK_BYTES = 32 << 20
"""A chunk is read and checked whole, so this bounds a reader's scratch memory."""

DTYPES = {
    str(each).removeprefix("torch."): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype)
}

Index = tuple[slice, ...]


class Chunk(NamedTuple):
    """A rectangle of the tensor `name`, and the unit that is stored."""

    name: str
    dtype: str
    full_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class LocalShard:
    """The memory in which this rank holds a rectangle of the tensor `name`."""

    name: str
    full_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    values: Tensor

    @classmethod
    def whole(cls, name: str, values: Tensor) -> "LocalShard":
        return cls(name, tuple(values.shape), (0,) * values.ndim, values)

    def chunks(self) -> Iterator[tuple[Chunk, Tensor]]:
        values, dtype = self.values, str(self.values.dtype).removeprefix("torch.")
        if values.nbytes <= MAX_CHUNK_BYTES or not values.ndim:
            if values.numel() or not math.prod(self.full_shape):
                chunk = Chunk(self.name, dtype, self.full_shape, self.offsets, (*values.shape,))
                yield chunk, values
            return
        height = max(MAX_CHUNK_BYTES // values[0].nbytes, 1)
        for top in range(0, len(values), height):
            rows, offsets = values[top : top + height], (self.offsets[0] + top, *self.offsets[1:])
            yield Chunk(self.name, dtype, self.full_shape, offsets, (*rows.shape,)), rows

    def overlap(self, chunk: Chunk) -> tuple[Index, Index] | None:
        """The index of their intersection in this part's values, and in the chunk's."""
        ours, theirs = [], []
        spans = zip(self.offsets, self.values.shape, chunk.offsets, chunk.shape, strict=True)
        for start, size, other_start, other_size in spans:
            low, high = max(start, other_start), min(start + size, other_start + other_size)
            if low >= high:
                return None
            ours.append(slice(low - start, high - start))
            theirs.append(slice(low - other_start, high - other_start))
        return tuple(ours), tuple(theirs)


def raw_bytes(values: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data
