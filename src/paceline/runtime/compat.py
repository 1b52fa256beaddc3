"""PyTorch's calls that are private, or differ between the supported versions."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

P = ParamSpec("P")
R = TypeVar("R")

# PyTorch 2.13 renamed these two.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

LAZY_IMPORTS = ("torch._dynamo", "torch._refs", "torch.distributed.pipelining")
"""The slow imports that are left until a worker needs them."""

_COMPILED, _CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside any DDP and `torch.compile` wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = dict(model.named_children()).get(_COMPILED)
    return model if compiled is None else unwrapped(compiled)


def map_tensors(model: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer as `to` does, so that FSDP learns of it."""
    model._apply(function)


def plain_name(name: str) -> str:
    """A tensor's name, without what `torch.compile` and activation checkpointing add to it."""
    return name.replace(f"{_COMPILED}.", "").replace(f"{_CHECKPOINTED}.", "")


def fake_backend() -> str:
    """The name of the fake process-group backend, which opens no connections."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # which registers it
    return "fake"


def collectives_begun() -> dict[str, int]:
    """The flight recorder's sequence number of each of this rank's groups, by a name for it.

    gloo counts sends and receives too, which differ between ranks, so a pipeline's are left out.
    """
    counts = {}
    for group, ranks in [*dist.distributed_c10d._world.pg_group_ranks.items()]:
        with suppress(RuntimeError):  # a backend that keeps no count
            is_shared = isinstance(group, dist.ProcessGroup) and len(ranks) > 1
            if is_shared and group.group_desc != "pipeline":
                name = f"{group.group_name}/{next(iter(ranks))}"
                counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def version(tensor: Tensor) -> int:
    """The tensor's version counter, which each in-place change increments."""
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


def leave_rendezvous(handler: Any) -> None:
    """Stop a node's keep-alives. `shutdown` would close the rendezvous for all nodes."""
    handler._stop_heartbeats()


def spare_nodes(handler: Any) -> int:
    """How many nodes wait for a place in a job that is full."""
    return len(handler._state_holder.state.redundancy_list)


def is_last_backward() -> bool:
    """Whether the running backward pass frees its graph: `retain_graph` is off."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def disable_compile(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the two seconds that importing the compiler takes."""

    @wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        plain: Callable[P, R] = function
        if torch.compiler.is_compiling():
            plain = torch.compiler.disable(function)
        return plain(*arguments, **named)

    return call


def with_fresh_outputs(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a custom autograd forward to return fresh tensor objects under torch.compile.

    PyTorch 2.11 silently gives a zero gradient to an output that an earlier op of the forward
    also returned, as an in-place op or a no-op cast does.
    """

    def call(ctx: Any, *arguments: Any) -> Any:
        result = forward(ctx, *arguments)
        if not torch.compiler.is_compiling():
            return result
        return result.detach() if isinstance(result, Tensor) else tuple(x.detach() for x in result)

    return call


def scaled_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, is_fast: bool
) -> Tensor:
    """A float8 matmul. `is_fast` turns on fast accumulation, which suits a forward pass."""
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=dtype, use_fast_accum=is_fast)


def scaled_grouped_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, offsets: Tensor
) -> Tensor:
    """`F.grouped_mm` of float8 matrices, with a scale for each row of `a` and column of `b`."""
    return torch._scaled_grouped_mm(a, b, a_scale, b_scale, offsets, out_dtype=torch.bfloat16)


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention on (batch, heads, length, head_dim). SDPA might choose another kernel."""
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention
    output: Tensor = operator(q, k, v, None, True, 0.0, True)[0]
    return output


def compile_forward(module: torch.nn.Module) -> None:
    """Run a module under torch.compile. Its own hooks, such as FSDP's, stay outside the graph."""
    import torch._dynamo

    limits = torch._dynamo.config
    # Modules share their code, but differ by shape, by window, and in evaluation.
    limits.recompile_limit = max(limits.recompile_limit, 64)
    module.forward = torch.compile(module.forward)
