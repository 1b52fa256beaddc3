"""Collectives along the first dimension. All but the plain ones carry gradients back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from paceline.kernels.function import Function
from paceline.runtime import compat
from paceline.runtime.backend import backend_of
from paceline.runtime.fsdp import Allocating, ReduceScatter
from paceline.runtime.stopwatch import phase

Operation = Callable[[Tensor], Tensor]


def all_gather(x: Tensor, group: ProcessGroup) -> Tensor:
    return _paired(x, partial(plain_all_gather, group=group), partial(_reduce_scatter, group=group))


def reduce_scatter(x: Tensor, group: ProcessGroup) -> Tensor:
    return _paired(x, partial(_reduce_scatter, group=group), partial(plain_all_gather, group=group))


def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    """Each rank's copy of the result gets a part of the gradient, and the parts are summed."""
    return _paired(x, *[partial(plain_all_reduce, group=group)] * 2)


def all_to_all(
    x: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Send each rank so many rows; by default, equal parts."""
    exchange = partial(plain_all_to_all, group=group)
    there = partial(exchange, sent=sent, received=received)
    return _paired(x, there, partial(exchange, sent=received, received=sent))


@phase("wait")
def plain_all_gather(x: Tensor, group: ProcessGroup) -> Tensor:
    result = x.new_empty(len(x) * group.size(), *x.shape[1:])
    compat.all_gather(result, x.contiguous(), group=group)
    return result


@phase("wait")
def plain_all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, group=group)
    return result


@phase("wait")
def plain_all_to_all(
    x: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    result = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
    dist.all_to_all_single(result, x.contiguous(), received, sent, group)
    return result


@phase("wait")
def _reduce_scatter(x: Tensor, group: ProcessGroup) -> Tensor:
    result = x.new_empty(len(x) // group.size(), *x.shape[1:])
    is_gloo = backend_of(x.device).collectives == "gloo"
    (_sum_traded if is_gloo else compat.reduce_scatter)(result, x.contiguous(), group=group)
    return result


def _sum_traded(result: Tensor, x: Tensor, group: ProcessGroup) -> None:
    """gloo's own reduce-scatter sums the whole on every rank, and takes over twice as long."""
    torch.sum(plain_all_to_all(x, group).view(-1, *result.shape), 0, out=result)


class TradedReduce(Allocating, ReduceScatter):
    """That reduce-scatter, for FSDP on a CPU."""

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        _sum_traded(output_tensor, input_tensor, group)


@compat.outside_compiler  # so that it can be timed
def _paired(x: Tensor, forward: Operation, backward: Operation) -> Tensor:
    return _Paired.run(x, forward, backward)


class _Paired(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Operation, backward: Operation) -> Tensor:
        ctx.operation = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.operation(grad), None, None
