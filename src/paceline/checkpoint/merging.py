"""Merge LoRA adapters into their base model's weights, one tensor at a time."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from paceline.model.slices import TensorSlice
from paceline.model.weight_files import WeightFiles, wrong_base_error
from paceline.spec.model.params import TOKEN_ROWS
from paceline.spec.settings.sections import LoraSettings


class Tensors(Protocol):
    """Whole tensors, one at a time and in order of name."""

    shapes: dict[str, tuple[int, ...]]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]: ...


class Merged:
    """The base's tensors with the adapters merged. A QLoRA base is quantized as in training."""

    def __init__(
        self, adapters: Tensors, base: WeightFiles, digest: str, lora: LoraSettings
    ) -> None:
        spec = base.model.spec
        if not spec.is_native or base.digest() != digest:
            raise wrong_base_error(base.model.name)
        params = sorted(spec.params.values())
        self._slices = [TensorSlice.whole(each).quantized(lora.base_bits) for each in params]
        self._adapters, self._base, self._scale = adapters, base, lora.scale
        self._token_rows = [*lora.token_rows(spec.new_tokens)]
        self._adapted = {
            x.name for x in params if len(x.shape) == 2 and x.lora(1)[0].name in adapters.shapes
        }
        self._with_rows = {x.name for x in params if x.module + TOKEN_ROWS in adapters.shapes}
        self.shapes = {each.name: each.shape for each in params}
        changed = self._adapted | self._with_rows | {x.name for x in self._slices if x.quantization}
        self.untouched = {
            name: dtype
            for name, dtype in base.dtypes.items()
            if name not in changed and base.shapes[name] == self.shapes.get(name)
        }
        """The tensors that are still the base's, with its types."""

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        adapters = (tensor for _, tensor in self._adapters)
        for shard in self._slices:
            whole = self._base.read_rounded(shard)
            if shard.name in self._adapted:
                a, b = next(adapters), next(adapters)
                whole.addmm_(b, a, alpha=self._scale)
            elif shard.name in self._with_rows:
                whole[self._token_rows] = next(adapters)
            yield shard.name, whole
