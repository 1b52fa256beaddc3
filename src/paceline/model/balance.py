"""The loss that spreads tokens evenly over experts, taken for each document by itself.

For a document of n tokens that chose expert e c[e] times, and gave it a mean probability p[e], the
loss is `experts * sum(c[e] / n * p[e])` (arXiv 2101.03961). Documents are weighted by their length.
Taken over a micro-batch instead, it would depend on which documents happen to share one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.kernels.function import Function
from paceline.runtime.backend import on_device
from paceline.spec.shape import ExpertShape


class Balance:
    """For one micro-batch. The loss's gradient joins the backward pass at each router."""

    def __init__(
        self,
        owners: NDArray[np.int64],
        lengths: NDArray[np.int64],
        weight: float,
        shape: ExpertShape,
        sum_counts: Callable[[Tensor], Tensor],
        device: torch.device,
    ) -> None:
        """`owners` gives each token's document, and a length of 0 marks filler.

        `sum_counts` adds up the counts of all the ranks that hold parts of these documents.
        """
        per_token = np.where(lengths > 0, 1 / lengths.clip(1).astype(np.float32), np.float32(0))
        arrays = (owners, per_token[:, None], np.array([weight / len(shape.layers)], np.float32))
        self.tensors = [on_device(each, device) for each in arrays]
        self._layers, self._top_k, self._sum_counts = shape.layers, shape.top_k, sum_counts
        self.sums = torch.zeros(len(shape.layers), 1 + shape.count, device=device)
        """For each layer with experts: its unweighted loss, summed over tokens, and then the
        tokens sent to each expert. A layer that is computed again writes its row again."""

    def __call__(self, layer: int, probabilities: Tensor, chosen: Tensor) -> Tensor:
        (owners, per_token, weight), experts = self.tensors, probabilities.shape[1]
        cells = (owners[:, None] * experts + chosen).flatten()
        counts = cells.new_zeros(len(per_token) * experts)
        counts = counts.index_add_(0, cells, torch.ones_like(cells)).view(-1, experts)
        slopes = (experts * self._sum_counts(counts) * per_token).index_select(0, owners)
        row = self.sums[self._layers.index(layer)]
        row[0], row[1:] = (slopes * probabilities.detach()).sum(), (counts * (per_token > 0)).sum(0)
        return _AddGradient.run(probabilities, slopes * weight)

    def from_logits(self, logits: Sequence[Tensor], hidden: Tensor) -> Tensor:
        """For routers that only report their logits. Gives `hidden`, which carries the gradient."""
        for layer, each in zip(self._layers, logits, strict=True):
            probabilities = each.float().softmax(-1)
            carrier = self(layer, probabilities, probabilities.topk(self._top_k).indices)
            hidden = hidden + 0 * carrier[0, 0]
        return hidden


class _AddGradient(Function):
    """As if `(x * slopes).sum()` were part of the loss, which is in another pipeline stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad + ctx.saved_tensors[0], None
