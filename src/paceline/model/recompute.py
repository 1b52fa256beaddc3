"""Keep what a result was made from, and make it again for the backward pass.

PyTorch's checkpoint drops what its function saves, but the next layer still keeps the function's
result. Here that is dropped too. So a norm's output can go without a matmul being run again, and a
whole block without its last one.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paceline.kernels.function import Function

T = TypeVar("T", Tensor, tuple[Tensor, Tensor])


def again(function: Callable[..., T], *inputs: Any) -> T:
    """`function(*inputs)`. Within `recalling`, nothing keeps its first result."""
    if not torch.is_grad_enabled():
        return function(*inputs)

    def offered(*inputs: Any) -> Any:
        result = function(*inputs)
        return _Offer.run(result) if isinstance(result, Tensor) else _offer_first(*result)

    result: T = checkpoint(offered, *inputs, use_reentrant=False, preserve_rng_state=False)
    return result


def recalling(is_on: bool) -> AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if is_on else nullcontext()


def _offer_first(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    return _Offer.run(first), second


class _Offer(Function):
    """Saves a tensor within the checkpoint, where a later layer can ask for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.is_offer, ctx.recalled = True, None
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        ctx.recalled = None
        return grad


def _pack(x: Tensor) -> Any:
    return x.grad_fn if getattr(x.grad_fn, "is_offer", False) else x.detach()


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    if packed.recalled is None:  # a checkpoint hands each tensor out only once
        packed.recalled = packed.saved_tensors[0].detach()
    recalled: Tensor = packed.recalled
    return recalled
