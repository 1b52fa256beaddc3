"""Activation checkpointing that also frees the checkpointed function's output.

torch.utils.checkpoint frees what its function saves, but the next layer still saves the function's
output. Here that is recomputed too. So a norm's output is freed without repeating a matmul, and a
whole block is recomputed without its last matmul.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paceline.kernels.function import Function
from paceline.model.offload import ActivationOffload, Offloaded


def checkpointed(function: Callable[..., tuple[Tensor, ...]], *inputs: Any) -> tuple[Tensor, ...]:
    """Checkpoint `function(*inputs)`. Within `SavedTensors`, its first output is not saved."""
    if not torch.is_grad_enabled():
        return function(*inputs)

    def marked(*inputs: Any) -> tuple[Tensor, ...]:
        first, *rest = function(*inputs)
        return _Recomputable.run(first, None, None), *rest

    return tuple(checkpoint(marked, *inputs, use_reentrant=False, preserve_rng_state=False))


def recomputable(result: Tensor, function: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """Mark `result` as `function(source)`, so that `SavedTensors` saves only `source`."""
    return _Recomputable.run(result, function, source.detach()) if result.requires_grad else result


def in_tiles(
    function: Callable[[Tensor], Tensor], x: Tensor, tokens: int, parameters: Iterable[Tensor]
) -> Tensor:
    """Apply `function` to `x` (tokens, width), in tiles of `tokens` rows. The shape is unchanged.

    Only `x` is kept. The backward pass runs each tile's forward pass again, and adds to the
    gradients of the `parameters` by itself.
    """
    return _InTiles.run(x, function, tokens, *parameters)


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """Saved-tensor hooks for one block, which free the tensors that can be recomputed.

    With an `offload`, the first saved tensor of this `shape`, the block's input, goes to the host.
    """

    def __init__(self, offload: ActivationOffload | None, shape: torch.Size) -> None:
        stored: list[tuple[weakref.ref[torch.UntypedStorage], weakref.ref[Offloaded]]] = []

        def pack(x: Tensor) -> Any:
            if getattr(x.grad_fn, "is_recomputable", False):
                return x.grad_fn
            if offload is None or x.shape != shape or not x.is_contiguous():
                return x.detach()
            if not stored:
                offloaded = offload.store(x.detach())
                stored.append((weakref.ref(x.untyped_storage()), weakref.ref(offloaded)))
                return offloaded
            storage, earlier = (each() for each in stored[0])
            return earlier if earlier and storage is x.untyped_storage() else x.detach()

        super().__init__(pack, _unpack)


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    if isinstance(packed, Offloaded):
        return packed.load()
    if packed.recomputed is None:  # a checkpoint unpacks each tensor only once
        with torch.no_grad():
            saved = packed.saved_tensors[0].detach()
            packed.recomputed = saved if packed.function is None else packed.function(saved)
    recomputed: Tensor = packed.recomputed
    return recomputed


class _Recomputable(Function):
    """An identity whose output a later layer's backward pass can recompute instead of saving.

    It saves `source`, if there is a `function` that makes `x` from that. Otherwise it saves `x`
    within a checkpoint.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor] | None, source: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x if function is None else source)
        ctx.is_recomputable, ctx.function, ctx.recomputed = True, function, None
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.recomputed = None
        return grad, None, None


class _InTiles(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], tokens: int, *_: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function, ctx.tokens, y = function, tokens, x.new_empty(x.shape)
        for tile, into in zip(x.split(tokens), y.split(tokens), strict=True):
            into.copy_(function(tile))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), x_grad = ctx.saved_tensors, grad.new_empty(grad.shape)
        tiles = (each.detach().split(ctx.tokens) for each in (x, grad, x_grad))
        for tile, tile_grad, into in zip(*tiles, strict=True):
            with torch.enable_grad():
                ctx.function(leaf := tile.detach().requires_grad_()).backward(tile_grad)
            into.copy_(leaf.grad)
        return x_grad, *[None] * (len(ctx.needs_input_grad) - 1)
