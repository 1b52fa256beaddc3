"""Show every rank the whole of a sharded model's trained weights, a few tensors at a time."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.parallel.model import ParallelModel
from paceline.runtime.world import World

_VALUES_AT_ONCE = 1 << 24


class WholeWeights:
    """Every rank iterates over it. No more is held than 16 million values, or one larger tensor."""

    def __init__(self, model: ParallelModel, dtype: torch.dtype, world: World) -> None:
        self._model, self._dtype, self._world = model, dtype, world
        own = {piece.name: piece.full_shape for piece, _ in model.trained_weights()}
        shapes = {name: shape for each in world.gather(own) for name, shape in each.items()}
        self._buckets: list[dict[str, tuple[int, ...]]] = []
        room = 0
        for name, shape in sorted(shapes.items()):
            if math.prod(shape) > room:
                self._buckets.append({})
                room = _VALUES_AT_ONCE
            self._buckets[-1][name], room = shape, room - math.prod(shape)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        """By their Hugging Face names. One rank has each value, so a sum with zeros is exact."""
        held = list(self._model.trained_weights())
        for bucket in self._buckets:
            sizes = [math.prod(shape) for shape in bucket.values()]
            flat = torch.zeros(sum(sizes), dtype=self._dtype, device=self._world.device)
            parts = zip(bucket.items(), flat.split(sizes), strict=True)
            tensors = {name: part.view(shape) for (name, shape), part in parts}
            for piece, values in held:
                if piece.name in tensors:
                    tensors[piece.name][piece.index] = values
            if self._world.size > 1:
                dist.all_reduce(flat)
            yield tensors
