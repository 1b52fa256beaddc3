"""Bring a sharded model's tensors together on rank 0, one at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.model.slices import LocalSlice, TensorSlice
from paceline.runtime.world import World


class Assembly:
    """Every rank makes one from its own slices, without replicas, and iterates over it.

    Rank 0 gets each whole tensor, in fp32 and in order of name. The others get nothing.
    """

    def __init__(self, held: Iterable[LocalSlice], world: World) -> None:
        self._world = world
        self._held = dict(sorted(held, key=lambda each: each[0].name))
        self._holders: dict[str, list[tuple[int, TensorSlice]]] = defaultdict(list)
        for rank, slices in enumerate(world.collect(list(self._held))):
            for shard in slices:
                self._holders[shard.name].append((rank, shard))
        self.shapes = {
            name: self._holders[name][0][1].param.shape for name in sorted(self._holders)
        }

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        if self._world.rank:
            for values in self._held.values():
                values = values.to("cpu", torch.float32).contiguous()
                dist.send(values, dst=0, group=self._world.control)
        for name, shape in self.shapes.items():
            whole = torch.full(shape, torch.nan)
            for rank, shard in self._holders[name]:
                whole[shard.index] = self._receive(rank, shard) if rank else self._held[shard]
            yield name, whole

    def _receive(self, rank: int, shard: TensorSlice) -> Tensor:
        values = torch.empty(shard.shape)
        dist.recv(values, src=rank, group=self._world.control)
        return values
