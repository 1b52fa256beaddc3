"""What Paceline needs of FSDP2 beyond its public interface."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Size, Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import HSDPMeshInfo

from paceline.runtime.stopwatch import phase

__all__ = [
    "AllGather",
    "Allocating",
    "ReduceScatter",
    "accumulate_gradients",
    "gather_in_background",
    "gathered_shards",
    "keep_gradients_in",
    "resharding_over",
    "time_waits",
]


class Allocating:
    """A custom collective's buffers, from the usual allocator."""

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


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


def gathered_shards(unit: FSDPModule) -> list[tuple[nn.Module, str, Size]]:
    """Each parameter's owner and name, and the shape of its shard, in the order of the gather."""
    group = unit._get_fsdp_state()._fsdp_param_group
    return [
        (each._module_info.module, each._module_info.param_name, each.padded_sharded_param_size)
        for each in (group.fsdp_params if group else ())
    ]


def time_waits(unit: FSDPModule) -> None:
    """Count its gathers and reductions, with their copies, as waiting."""
    group = unit._get_fsdp_state()._fsdp_param_group
    for name in (
        ("unshard", "wait_for_unshard", "post_backward", "finalize_backward") if group else ()
    ):
        setattr(group, name, phase("wait")(getattr(group, name)))


def keep_gradients_in(unit: FSDPModule, dtype: torch.dtype) -> None:
    """FSDP would give each shard a gradient of the shard's own type."""
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    choose_types = group._init_mp_dtypes

    def choose_and_change() -> None:
        choose_types()
        group._orig_dtype = dtype
        for each in group.fsdp_params:
            if each.sharded_param.requires_grad:
                each.sharded_param.grad_dtype = dtype

    group._init_mp_dtypes = choose_and_change  # type: ignore[method-assign]


def gather_in_background(root: FSDPModule) -> None:
    """A CPU has no streams, so its gathers overlap compute only as asynchronous operations."""
    root._set_unshard_async_op(True)
