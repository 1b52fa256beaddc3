"""All-gather a block's matrices in float8, since its matmuls would cast them to that anyway."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule

from paceline.kernels.float8 import Operand, float8_types, to_float8, widened
from paceline.model.layers import Linear
from paceline.parallel.collectives import plain_all_gather
from paceline.runtime import compat
from paceline.runtime.fsdp import AllGather, Allocating, gathered_shards

_ALIGNMENT_BYTES = 16


class Float8Gather(Allocating, AllGather):
    """Each row has its own scale, so ranks need not share one. Other parameters stay exact."""

    def __init__(self, unit: FSDPModule, ranks: int) -> None:
        self._ranks = ranks
        self._shards = [
            (shape, isinstance(owner, Linear) and name == "weight" and owner.allows_float8)
            for owner, name, shape in gathered_shards(unit)
        ]

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        if group.size() != self._ranks:  # the secondary (hpZ) shards have another layout
            return compat.all_gather(output_tensor, input_tensor, group=group, async_op=async_op)
        sizes = [s.numel() for s, _ in self._shards]
        dtype = float8_types(input_tensor.device)[0]
        sent: list[Tensor] = []
        for shard, (shape, is_matrix) in zip(input_tensor.split(sizes), self._shards, strict=True):
            sent += (
                to_float8(shard.view(shape), dtype, True, True, False)[:2] if is_matrix else [shard]
            )

        arrived = iter(_gather_all(sent, group))
        places = output_tensor.view(self._ranks, -1).split(sizes, 1)
        for into, (shape, is_matrix) in zip(places, self._shards, strict=True):
            values = next(arrived)
            if is_matrix:
                values = widened(Operand(values, next(arrived)))[:, : shape[0], : shape[1]]
            into.view(values.shape).copy_(values)
        return None


def _gather_all(tensors: list[Tensor], group: ProcessGroup) -> list[Tensor]:
    """All-gather each tensor to (ranks, *shape), as bytes in a single collective."""
    parts = [each.flatten().view(torch.uint8) for each in tensors]
    parts = [torch.nn.functional.pad(each, (0, -len(each) % _ALIGNMENT_BYTES)) for each in parts]
    arrived = plain_all_gather(torch.cat(parts)[None], group).split(list(map(len, parts)), 1)
    return [
        part[:, : like.nbytes].view(like.dtype).unflatten(1, like.shape)
        for part, like in zip(arrived, tensors, strict=True)
    ]
