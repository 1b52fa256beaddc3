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
    # On a GPU, adding rows in place would use atomics, and no two runs would round alike.
    if sink is None or not table.is_cpu:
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
            table.grad.index_add_(0, ids, grad)
            return None, None, None
        sums = torch.zeros_like(table, dtype=sum_type)
        return None, sums.index_add_(0, ids, grad.to(sum_type)), None
