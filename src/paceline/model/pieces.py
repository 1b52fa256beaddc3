"""Say which part of which Hugging Face tensor each parameter holds.

A parameter is a stack of pieces: the merged projection is `[q; k; v]`, and a shard of it is a few
rows of those. Initialising, loading and exporting all go piece by piece, so none of them knows
how the model is merged or sharded.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

import torch
from torch import Tensor, nn

from paceline.kernels.packing import Packing

Start = Literal["normal", "uniform", "ones", "zeros"]

NEW_ROWS = ".token_adapter.trainable_tokens_delta"
"""After a table's name, PEFT's for the rows that train while the others are frozen."""

_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Piece:
    name: str
    full_shape: tuple[int, ...]
    region: tuple[range, ...]
    start: Start
    """How the tensor is initialised when it is not loaded."""
    copies: int = 1
    """How many neighbouring tensor-parallel ranks hold this same piece."""
    packing: Packing | None = None
    """If it has one, what holds the piece is packed rows, and not its values."""
    token_ids: tuple[int, ...] = ()
    """If it is some rows of a table, the token of each."""

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...], start: Start) -> "Piece":
        return cls(name, shape, tuple(range(size) for size in shape), start)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(span) for span in self.region)

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(span.start, span.stop) for span in self.region)

    @property
    def is_adapter(self) -> bool:
        return ".lora_" in self.name or self.is_new_rows

    @property
    def is_new_rows(self) -> bool:
        return self.name.endswith(NEW_ROWS)

    def narrow(self, dim: int, part: range) -> "Piece":
        """A part of this piece, counted from the piece's own start."""
        region = list(self.region)
        region[dim] = region[dim][part.start : part.stop]
        return dataclasses.replace(self, region=tuple(region))


Held = tuple[Piece, Tensor]
"""A piece, and a view of the memory that holds it or its gradient."""


class Weighted(nn.Module):
    """A module with parameters of its own. They are made without memory, on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: dict[str, Sequence[Piece]] = {}
        self.packings: dict[str, Packing] = {}

    def declare(self, name: str, pieces: Sequence[Piece]) -> None:
        """Make a parameter that stacks these pieces. If it exists, only its shape changes."""
        shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
        old = getattr(self, name, None)
        empty = torch.empty(shape, device="meta", dtype=None if old is None else old.dtype)
        self.register_parameter(name, nn.Parameter(empty, old is None or old.requires_grad))
        self.pieces[name] = pieces

    def pack(self, name: str, bits: int) -> None:
        """Hold a frozen matrix in so many bits. It keeps its type, as FSDP shards only floats."""
        old, columns = self.get_parameter(name), self.pieces[name][0].region[1]
        packing = self.packings[name] = Packing(bits, columns.start, len(columns))
        empty = old.new_empty(len(old), packing.row_bytes // old.element_size())
        self.register_parameter(name, nn.Parameter(empty, requires_grad=False))
        self.pieces[name] = [dataclasses.replace(p, packing=packing) for p in self.pieces[name]]


def stacks(model: nn.Module) -> Iterator[tuple[nn.Parameter, Sequence[Piece]]]:
    """Each parameter of the model, with its pieces."""
    for module in model.modules():
        if isinstance(module, Weighted):
            yield from ((attrgetter(name)(module), each) for name, each in module.pieces.items())


def fill(piece: Piece, into: Tensor, write: Callable[[Piece, Tensor], None]) -> None:
    """Have `write` give a piece its values. A packed one is never whole in any other form."""
    if (packing := piece.packing) is None:
        return write(piece, into)
    columns = range(packing.columns.start, min(packing.columns.stop, piece.full_shape[1]))
    height = max(_VALUES_AT_ONCE // len(columns), 1)
    for top in range(0, len(into), height):
        rows = piece.region[0][top : top + height]
        values = into.new_empty(len(rows), len(columns), dtype=torch.float32)
        write(dataclasses.replace(piece, region=(rows, columns), packing=None), values)
        packing.pack(values, into[top : top + height])
    return None


def unstack(pieces: Sequence[Piece], rows: Tensor, first_row: int = 0) -> Iterator[Held]:
    """What `rows` hold, if they are the rows of a stack from `first_row` on."""
    top = -first_row
    for piece in pieces:
        start, stop = max(top, 0), min(top + piece.shape[0], len(rows))
        if start < stop:
            yield piece.narrow(0, range(start - top, stop - top)), rows[start:stop]
        top += piece.shape[0]
