"""PyTorch's calls that are private, or differ between the supported versions."""

import importlib
import inspect
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# PyTorch 2.13 renamed these two.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def idle_backend() -> str:
    """The name of a backend that opens no connections, for groups that are never used."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # which registers it
    return "fake"


def version(tensor: Tensor) -> int:
    """A count that each change in place adds to."""
    return tensor._version


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor starts."""
    key = (tensor.shape, tensor.device_mesh, tensor.placements)
    if key not in _offsets:
        _offsets[key] = tuple(tensor.__create_chunk_list__()[0].offsets)
    return _offsets[key]


_offsets: dict[object, tuple[int, ...]] = {}


def dcp_location(file: str, start: int, length: int) -> object:
    """Where an entry lies, as torch.distributed.checkpoint's reader wants it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, start, length)


def dump_allocator(path: Path) -> None:
    """Write a GPU's memory blocks, for pytorch.org/memory_viz."""
    torch.cuda.memory._dump_snapshot(str(path))


def leave_rendezvous(handler: Any) -> None:
    """Stop a node's keep-alives. `shutdown` would close the rendezvous for all nodes."""
    handler._stop_heartbeats()


@cache
def has_flash_attention(device: torch.device, head_dim: int) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and head_dim % 8 == 0
        and head_dim <= 256
    )


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, window: int | None
) -> Tensor:
    """Causal flash attention within each segment of (tokens, heads, head_dim) inputs."""
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, object] = {"window_size": (-1 if window is None else window - 1, 0)}
    if _varlen_takes_grouped_queries():
        options["enable_gqa"] = True
    else:  # PyTorch 2.11
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    output = varlen_attn(q, k, v, bounds, bounds, longest, longest, **options)  # type: ignore[arg-type]
    assert isinstance(output, Tensor)
    return output


@cache
def _varlen_takes_grouped_queries() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters
