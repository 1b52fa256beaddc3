"""The loss that spreads tokens evenly over experts, taken for each document by itself.

For a document of n tokens that chose expert e c[e] times, and gave it a mean probability p[e], the
loss is `experts * sum(c[e] / n * p[e])` (arXiv 2101.03961). Documents are weighted by their length.
Taken over a micro-batch instead, it would depend on which documents happen to share one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.kernels.function import Function


class Balance:
    """For one micro-batch. The loss's gradient joins the backward pass at each router."""

    def __init__(
        self, owners: Tensor, lengths: Tensor, weight: float, sum_counts: Callable[[Tensor], Tensor]
    ) -> None:
        """`owners` gives each token's document, and a length of 0 marks filler.

        `sum_counts` adds up the counts of all the ranks that hold parts of these documents.
        """
        self._owners, self._weight, self._sum_counts = owners, weight, sum_counts
        self._per_token = torch.where(lengths > 0, 1 / lengths, 0)[:, None]
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        """The unweighted loss, summed over tokens, and the tokens sent to each expert. A layer
        that is computed again replaces its entry."""

    def __call__(self, layer: int, probabilities: Tensor, chosen: Tensor) -> Tensor:
        experts = probabilities.shape[1]
        cells = (self._owners[:, None] * experts + chosen).flatten()
        counts = cells.new_zeros(len(self._per_token) * experts)
        counts = counts.index_add_(0, cells, torch.ones_like(cells)).view(-1, experts)
        load = (counts * (self._per_token > 0)).sum(0)
        slopes = (experts * self._sum_counts(counts) * self._per_token).index_select(
            0, self._owners
        )
        self.layers[layer] = ((slopes * probabilities.detach()).sum(), load)
        return _AddGradient.run(probabilities, slopes * self._weight)


class _AddGradient(Function):
    """As if `(x * slopes).sum()` were part of the loss, which is in another pipeline stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad + ctx.saved_tensors[0], None
