"""Collectives along dim 0. They are differentiable, except those named `plain_*`."""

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
    return _differentiable(
        x, partial(plain_all_gather, group=group), partial(_reduce_scatter, group=group)
    )


def reduce_scatter(x: Tensor, group: ProcessGroup) -> Tensor:
    return _differentiable(
        x, partial(_reduce_scatter, group=group), partial(plain_all_gather, group=group)
    )


def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    """A sum over ranks, whose backward pass is an all-reduce too."""
    return _differentiable(x, *[partial(plain_all_reduce, group=group)] * 2)


def all_to_all(
    x: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """`sent` and `received` are the rows for each rank; by default the split is even."""
    exchange = partial(plain_all_to_all, group=group)
    forward = partial(exchange, sent=sent, received=received)
    return _differentiable(x, forward, partial(exchange, sent=received, received=sent))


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
    (_reduce_scatter_by_all_to_all if is_gloo else compat.reduce_scatter)(
        result, x.contiguous(), group=group
    )
    return result


def _reduce_scatter_by_all_to_all(result: Tensor, x: Tensor, group: ProcessGroup) -> None:
    """Reduce-scatter by all-to-all. gloo's own all-reduces everything, and takes twice as long."""
    torch.sum(plain_all_to_all(x, group).view(-1, *result.shape), 0, out=result)


class GlooReduceScatter(Allocating, ReduceScatter):
    """The all-to-all reduce-scatter, as FSDP's custom collective on gloo."""

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        _reduce_scatter_by_all_to_all(output_tensor, input_tensor, group)


@compat.disable_compile  # so that it can be timed
def _differentiable(x: Tensor, forward: Operation, backward: Operation) -> Tensor:
    return _Collective.run(x, forward, backward)


class _Collective(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Operation, backward: Operation) -> Tensor:
        ctx.operation = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.operation(grad), None, None
