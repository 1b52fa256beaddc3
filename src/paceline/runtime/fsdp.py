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
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather as AllGather
from torch.distributed.fsdp._fully_shard._fsdp_api import ReduceScatter as ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import HSDPMeshInfo

from paceline.runtime.stopwatch import phase


class Allocating:
    """The `allocate` method of FSDP's custom collectives, with the default allocator."""

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


@contextmanager
def resharding_over(mesh: DeviceMesh) -> Iterator[None]:
    """Within this, `fully_shard` reshards to this (replicas, shards) mesh after forward.

    Given a number of ranks instead, it makes new process groups for every module. It does so from
    the ranks of its own mesh alone, which fails when other ranks have other meshes.
    """
    module = importlib.import_module("torch.distributed.fsdp._fully_shard._fully_shard")
    info = HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
    with mock.patch.object(module, "_get_post_forward_mesh_info", lambda *_: info):
        yield


def accumulate_gradients(root: nn.Module) -> None:
    """Accumulate deferred weight gradients into FSDP's fp32 sums."""
    for unit in (each for each in root.modules() if isinstance(each, FSDPModule)):
        group = unit._get_fsdp_state()._fsdp_param_group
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
    """Time a unit's all-gathers and reductions, with their copies, as the `wait` phase."""
    group = unit._get_fsdp_state()._fsdp_param_group
    names = ("unshard", "wait_for_unshard", "post_backward", "finalize_backward")
    for name in names if group else ():
        setattr(group, name, phase("wait")(getattr(group, name)))


def keep_gradients_in(unit: FSDPModule, dtype: torch.dtype) -> None:
    """Keep a unit's sharded gradients in `dtype`. FSDP would use the parameters' own."""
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
    """Make all-gathers async ops. A CPU has no streams, so only then do they overlap compute."""
    root._set_unshard_async_op(True)
