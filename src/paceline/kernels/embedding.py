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
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        (ids,), table = ctx.saved_tensors, ctx.table
        if ctx.frozen_id is not None:
            grad = grad.masked_fill((ids == ctx.frozen_id)[:, None], 0)
        # Sum each token's rows in fp32 first, or a common token's would be lost to rounding.
        distinct, places = ids.unique(return_inverse=True)
        sums = torch.zeros(len(distinct), grad.shape[1], dtype=wide(grad.dtype))
        sums.index_add_(0, places, grad.to(sums.dtype))
        if table.grad is None:
            table.grad = torch.zeros_like(table)
        table.grad.index_add_(0, distinct, sums.to(table.dtype))
        return None, None, None
