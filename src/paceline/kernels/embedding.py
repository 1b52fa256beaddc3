"""Look tokens up in a table, touching only their rows in the backward pass."""

from typing import Any

import torch
from torch import Tensor

from paceline.kernels.function import Function, wide
from paceline.kernels.gradients import GradientSink


def embedding(
    ids: Tensor, table: Tensor, frozen_id: int | None = None, sink: GradientSink | None = None
) -> Tensor:
    """The rows of `table` for `ids`. The row `frozen_id` gets no gradient."""
    # PyTorch's own serves a 16-bit table on a GPU, where it takes its sums in fp32.
    if sink is None or not (table.is_cpu or table.dtype == torch.float32):
        return torch.nn.functional.embedding(ids, table, frozen_id)
    return _Embedding.run(ids, table, frozen_id)


class _Embedding(Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, frozen_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table, ctx.frozen_id = table, frozen_id
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        (ids,), table = ctx.saved_tensors, ctx.table
        if ctx.frozen_id is not None:
            grad = grad.masked_fill((ids == ctx.frozen_id)[:, None], 0)
        sum_type = wide(table.dtype)  # in 16 bits, a common token's rows would be lost to rounding
        if table.grad is not None and table.grad.dtype == sum_type:
            _add_rows(table.grad, ids, grad)
            return None, None, None
        sums = torch.zeros_like(table, dtype=sum_type)
        return None, _add_rows(sums, ids, grad.to(sum_type)), None


def _add_rows(sums: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """Each of the two rounds alike in every run on one kind of device, and not on the other."""
    return sums.index_add_(0, ids, rows) if sums.is_cpu else sums.index_put_((ids,), rows, True)
