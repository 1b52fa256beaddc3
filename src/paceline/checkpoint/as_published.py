"""Give a transformers model's tensors the names and dtypes of its source's files.

transformers renames and fuses tensors as it loads them, and leaves out those that it does not use,
such as the layers for predicting several tokens.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.merging import Tensors
from paceline.model.hf.loading import empty_model, stays_in_fp32
from paceline.model.weight_files import WeightFiles


class AsPublished:
    """The model's tensors, followed by those that only the source has, each with its dtype."""

    def __init__(
        self,
        tensors: Tensors,
        trained: Collection[str],
        config: Mapping[str, Any],
        source: WeightFiles | None,
        dtype: torch.dtype,
    ) -> None:
        """`dtype` is for the `trained` tensors, unless transformers keeps them in fp32."""
        self._tensors, self._source, self._model = tensors, source, empty_model(config)
        self._stored = source.dtypes if source else {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        empty = {name: torch.empty(x, device="meta") for name, x in tensors.shapes.items()}
        frozen = dict(self._renamed(x for x in empty.items() if x[0] not in trained))
        for name, tensor in self._renamed(empty.items()):
            usual = torch.float32 if stays_in_fp32(self._model, name) else dtype
            self.shapes[name] = tuple(tensor.shape)
            self.dtypes[name] = self._stored.get(name, usual) if name in frozen else usual
        self._unused = self._only_in_source()
        if source:
            for name in self._unused:
                self.shapes[name], self.dtypes[name] = source.shapes[name], source.dtypes[name]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._renamed(self._tensors)
        if self._source:
            yield from ((name, self._source.as_stored(name)) for name in self._unused)

    def _renamed(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Undo transformers' conversions, a module at a time, as it may have split a tensor."""
        from transformers.core_model_loading import revert_weight_conversion

        prefix = f"{self._model.base_model_prefix}."
        for _, some in itertools.groupby(tensors, lambda each: each[0].rsplit(".", 2)[0]):
            group = dict(some)
            if not group.keys() <= self._stored.keys():
                group = revert_weight_conversion(self._model, group)
            for name, tensor in sorted(group.items(), key=lambda each: each[0]):
                is_bare = name not in self._stored and name.removeprefix(prefix) in self._stored
                yield name.removeprefix(prefix) if is_bare else name, tensor

    def _only_in_source(self) -> list[str]:
        """The source's tensors to copy. A renamed one is not, as that would undo its training."""
        held = self._model.state_dict()
        tied = dict(self._renamed(x for x in held.items() if x[0] not in self._tensors.shapes))
        others = sorted(self._stored.keys() - self.shapes.keys() - tied.keys())
        if self.shapes.keys() <= self._stored.keys():
            return others
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        return [name for name in others if any(re.search(each, name) for each in ignored)]
