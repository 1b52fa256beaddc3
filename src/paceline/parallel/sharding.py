"""Shard parameters over data-parallel ranks with FSDP2."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from paceline.model.decoder import Decoder


def shard(decoder: Decoder, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Each block is gathered by itself. What the loss needs stays with the root."""
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    units = [decoder.embedding] if decoder.head else []
    for unit in [*units, *decoder.blocks, decoder]:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
        assert isinstance(unit, FSDPModule)
        # The objective has divided by the global count already, so gradients are only summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def local_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """The rows of a parameter or gradient that this rank holds, and the number of the first."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), 0
    mesh = tensor.device_mesh
    rows_each = -(-len(tensor) // mesh.size(-1))
    return tensor.to_local().detach(), rows_each * mesh.get_local_rank(mesh.ndim - 1)
