"""Look rows up by index, with a backward pass that sums repeats in fp32 and in a fixed order."""

from typing import Any

import torch
from torch import Tensor

from paceline.kernels.function import Function, wide
from paceline.kernels.gradients import GradientSink
from paceline.kernels.quantization import compute_copy
from paceline.runtime.backend import backend_of


def embedding(
    ids: Tensor, table: Tensor, frozen_id: int | None = None, sink: GradientSink | None = None
) -> Tensor:
    """The rows of `table` for `ids`. The row `frozen_id` gets no gradient.

    With a `sink`, the backward pass touches only those rows of a gradient that exists already.
    """
    # PyTorch's own serves FSDP's 16-bit table on a GPU, where it takes its sums in fp32.
    is_gathered = table.grad is None and table.element_size() == 2
    if sink is None or (is_gathered and backend_of(table.device).kind == "gpu"):
        return torch.nn.functional.embedding(ids, table, frozen_id)
    return _Embedding.run(ids, table, frozen_id)


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, where a row may be taken many times."""
    return _GatherRows.run(x, rows)


class _Embedding(Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, frozen_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table, ctx.frozen_id = table, frozen_id
        return compute_copy(table).index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        (ids,), table = ctx.saved_tensors, ctx.table
        if ctx.frozen_id is not None:
            grad = grad.masked_fill((ids == ctx.frozen_id)[:, None], 0)
        if table.grad is None:
            return None, _summed(grad, ids, len(table)), None
        if table.grad.dtype == wide(table.grad.dtype):
            _add_rows(table.grad, ids, grad)
            return None, None, None
        # In 16 bits, a common token's rows would be lost to rounding. So they are first summed at
        # the token's first place, which leaves only zeros to add from its other places.
        places = torch.arange(len(ids), device=ids.device)
        firsts = ids.new_full((len(table),), len(ids)).scatter_reduce_(0, ids, places, "amin")
        sums = _summed(grad, firsts.index_select(0, ids), len(ids))
        table.grad.index_add_(0, ids, sums.to(table.grad.dtype))
        return None, None, None


class _GatherRows(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.count = x.shape[0]
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.saved_tensors[0], ctx.count).to(grad.dtype), None


def _summed(rows: Tensor, ids: Tensor, count: int) -> Tensor:
    return _add_rows(rows.new_zeros(count, *rows.shape[1:], dtype=wide(rows.dtype)), ids, rows)


def _add_rows(sums: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """A deterministic index-add. CPUs and GPUs are each deterministic with a different op."""
    if backend_of(sums.device).kind == "cpu":
        return sums.index_add_(0, ids, rows.to(sums.dtype))
    return sums.index_put_((ids,), rows.to(sums.dtype), accumulate=True)
