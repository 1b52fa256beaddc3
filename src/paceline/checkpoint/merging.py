"""Fold adapters into the weights that they were trained on, one tensor at a time."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from paceline.model.pieces import NEW_ROWS
from paceline.model.weight_files import WeightFiles, other_base, whole_pieces
from paceline.spec.architecture import Architecture
from paceline.spec.settings.sections import LoraSettings


class Tensors(Protocol):
    """Whole tensors, one at a time and in order of name."""

    shapes: dict[str, tuple[int, ...]]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]: ...


class Merged:
    """The base's tensors with the adapters added. A base that was packed is rounded alike here."""

    def __init__(
        self, adapters: Tensors, base: WeightFiles, digest: str, lora: LoraSettings
    ) -> None:
        shape = base.model.architecture
        if not isinstance(shape, Architecture) or base.digest() != digest:
            raise other_base(base.model.name)
        self._pieces = sorted(whole_pieces(shape, lora.base_bits), key=lambda piece: piece.name)
        self._adapters, self._base, self._scale = adapters, base, lora.scale
        self._adapted = {name.partition(".lora_")[0] + ".weight" for name in adapters.shapes}
        self._token_rows = [*lora.token_rows(shape.new_tokens)]
        self.shapes = {piece.name: piece.full_shape for piece in self._pieces}
        changed = self._adapted | {x.removesuffix(NEW_ROWS) + ".weight" for x in adapters.shapes}
        changed |= {piece.name for piece in self._pieces if piece.packing}
        self.untouched = {
            name: dtype
            for name, dtype in base.dtypes.items()
            if name not in changed and base.shapes[name] == self.shapes.get(name)
        }
        """The tensors that are still the base's, with its types."""

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        adapters = (tensor for _, tensor in self._adapters)
        for piece in self._pieces:
            whole = self._base.read_rounded(piece)
            if piece.name in self._adapted:
                a, b = next(adapters), next(adapters)
                whole.addmm_(b, a, alpha=self._scale)
            elif piece.name.removesuffix(".weight") + NEW_ROWS in self._adapters.shapes:
                whole[self._token_rows] = next(adapters)
            yield piece.name, whole
