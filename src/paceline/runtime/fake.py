"""What a rehearsal needs of PyTorch's fake tensors and fake process group, which are private."""

import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from paceline.runtime import compat
from paceline.spec.errors import UserError

DEVICE = torch.device("meta")


@cache
def _mode() -> FakeTensorMode:
    """The process's one fake mode, as a cached tensor may outlive the rehearsal that made it."""
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if function is torch.ops.aten.addmm.dtype_out:  # whose shapes PyTorch 2.11 fails to work out
        return kwargs["out"]
    with _mode() as mode:
        result = function(*args, **kwargs)
    # Its weak references would keep a module from swapping its parameters, as `to` does.
    mode.fake_tensor_converter.tensor_memo.clear()
    return result


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_inferring_shapes() -> bool:
    """DTensor finds an operator's global shapes by running it under a fake mode of its own."""
    return active_fake_mode() is not None


class _Stream(torch.cpu.Stream):
    def record_event(self) -> Any:
        return torch.cpu.Event()


@contextmanager
def as_accelerator(on_resize: Callable[[UntypedStorage], None]) -> Iterator[None]:
    """Make PyTorch treat the meta device as a GPU. `on_resize` sees FSDP free its storages."""
    groups = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    streams = {name: getattr(torch.cpu, name) for name in torch.cpu.__all__}
    streams |= {"Stream": _Stream, "current_stream": _Stream, "current_device": lambda: None}
    module = SimpleNamespace(**streams)
    resize = UntypedStorage.resize_

    def resized(storage: UntypedStorage, size: int) -> None:
        resize(storage, size)
        on_resize(storage)

    with ExitStack() as patches:
        for owner, name, value in (
            (torch, DEVICE.type, module),
            (groups.FSDPParamGroup, "_validate_no_meta_params", lambda _: None),
            (UntypedStorage, "resize_", resized),
        ):
            patches.enter_context(mock.patch.object(owner, name, value, create=True))
        library = patches.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("scaled_dot_product_attention", _efficient_attention, "AutogradMeta")
        yield


def _efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *rest: Any, **_: Any
) -> Tensor:
    """The kernel that SDPA can always take on a GPU. On meta tensors it would hold all scores."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -math.inf)
    bias = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    operator = torch.ops.aten._scaled_dot_product_efficient_attention
    output: Tensor = operator(q, k, v, bias, True, *rest[:2])[0]
    return output


@contextmanager
def process_group(rank: int, size: int) -> Iterator[None]:
    """Join a fake process group of `size` ranks, whose collectives do nothing."""
    if size == 1:
        yield
        return
    if dist.is_initialized():
        raise UserError("Several devices cannot be rehearsed within a job. Do it in one process.")
    importlib.import_module("torch.distributed._tools.fake_collectives")
    backend = compat.fake_backend()
    with mock.patch.dict(dist.Backend.backend_capability, {backend: ["cpu", DEVICE.type]}):
        dist.init_process_group(backend, store=dist.HashStore(), rank=rank, world_size=size)
        try:
            yield
        finally:
            dist.destroy_process_group()
            # It would give a later rehearsal equal meshes, whose groups are gone.
            importlib.import_module("torch.distributed.tensor.debug")._clear_sharding_prop_cache()
