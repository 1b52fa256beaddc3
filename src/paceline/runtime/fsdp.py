"""What Paceline needs of FSDP2 beyond its public interface."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import HSDPMeshInfo

__all__ = [
    "AllGather",
    "ReduceScatter",
    "accumulate_gradients",
    "gather_in_background",
    "resharding_over",
]


@contextmanager
def resharding_over(mesh: DeviceMesh) -> Iterator[None]:
    """In here, `fully_shard` shards over this (replicas, shards) mesh after the forward pass.

    Given a number of ranks instead, it makes new process groups for every module. It does so from
    the ranks of its own mesh alone, which fails when other ranks have other meshes.
    """
    module = importlib.import_module("torch.distributed.fsdp._fully_shard._fully_shard")
    info = HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
    with mock.patch.object(module, "_get_post_forward_mesh_info", lambda *_: info):
        yield


def accumulate_gradients(root: nn.Module) -> None:
    """Move gradients that came after their backward pass into FSDP's fp32 sums."""
    for module in root.modules():
        group = (
            module._get_fsdp_state()._fsdp_param_group if isinstance(module, FSDPModule) else None
        )
        for parameter in group.fsdp_params if group else ():
            parameter.accumulate_unsharded_grad_if_needed()
            parameter.to_accumulated_grad_if_needed()


def gather_in_background(root: FSDPModule) -> None:
    """A CPU has no streams, so its gathers overlap compute only as asynchronous operations."""
    root._set_unshard_async_op(True)
