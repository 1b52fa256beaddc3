"""The output layer and the loss in one pass, which never holds all the logits.

The logits are made a chunk of tokens at a time. The loss of a token depends on its own
log-probability alone, so the chunk's gradients can be formed at once and its logits dropped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.kernels.function import Function, wide
from paceline.kernels.gradients import GradientSink
from paceline.kernels.matmul import add_matmul, matmul
from paceline.planner.memory import LOGITS_AT_ONCE
from paceline.runtime import compat

TokenLoss = Callable[[Tensor, slice], Tensor]
"""Each token's loss, from the log-probabilities of a chunk and its place among the targets."""

# Logits in a chunk, and entries of the vocabulary in a tile of it. A CPU's tiles fit its cache.
_CPU_SIZES, _GPU_SIZES = (LOGITS_AT_ONCE["cpu"], 4096), (LOGITS_AT_ONCE["gpu"], 1 << 30)


class VocabularyShard(NamedTuple):
    """This rank's rows of the output layer start at `first`, and the group has the others."""

    first: int
    most_rows: int
    group: dist.ProcessGroup


def negative_log_likelihood(weights: Tensor | float = 1.0) -> TokenLoss:
    """Cross-entropy, with one weight for all targets or one for each."""
    if isinstance(weights, Tensor):
        return lambda log_probs, chunk: -weights[chunk] * log_probs
    return lambda log_probs, _: -weights * log_probs


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_loss: TokenLoss,
    *,
    shard: VocabularyShard | None = None,
    sink: GradientSink | None = None,
    chunk_tokens: int | None = None,
) -> Tensor:
    """The sum of `token_loss` over the log-probabilities that `hidden @ weight.T` gives `targets`.

    With a `sink`, the gradient of `weight` may be added to `weight.grad` in this call, so the
    result must go into the backward pass unscaled. With a `shard`, every rank gets the whole loss
    and its own part of the gradient of `hidden`.
    """
    at_once, tile_size = _CPU_SIZES if hidden.is_cpu else _GPU_SIZES
    rows = shard.most_rows if shard else len(weight)  # all ranks must make the same chunks
    chunks = _even_parts(len(targets), chunk_tokens or max(at_once // rows, 1))
    targets = targets - shard.first if shard else targets
    tiling = chunks, _even_parts(len(weight), tile_size)
    training = torch.is_grad_enabled()
    return _LinearLoss.run(hidden, weight, targets, token_loss, tiling, shard, sink, training)


class _LinearLoss(Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        token_loss: TokenLoss,
        tiling: tuple[list[slice], list[slice]],
        shard: VocabularyShard | None,
        sink: GradientSink | None,
        training: bool,
    ) -> Tensor:
        needs_hidden, needs_weight = (training and needed for needed in ctx.needs_input_grad[:2])
        sum_type, head, (chunks, entries) = wide(hidden.dtype), weight.to(hidden.dtype), tiling
        loss = hidden.new_zeros((), dtype=sum_type)
        hidden_grad = torch.zeros_like(hidden, dtype=sum_type) if needs_hidden else None
        # Chunks are summed in fp32. If the weight is fp32 too, its own gradient serves for that.
        in_place = needs_weight and sink is not None and weight.dtype == sum_type
        weight_grad = weight.grad if in_place else None
        if needs_weight and weight_grad is None:
            weight_grad = torch.zeros_like(weight, dtype=sum_type)

        for chunk in chunks:
            tiles = [_Tile(hidden[chunk], head[at], targets[chunk] - at.start) for at in entries]
            log_total, picked = _combined([(tile.log_total, tile.picked) for tile in tiles], shard)
            with torch.enable_grad():
                log_probs = (picked - log_total).squeeze(1).requires_grad_()
                chunk_loss = token_loss(log_probs, chunk).sum()
            loss += chunk_loss.detach()
            slopes = torch.autograd.grad(chunk_loss, log_probs)[0][:, None]
            for at in entries if needs_hidden or needs_weight else ():
                logits_grad = tiles.pop(0).gradient(log_total, slopes).to(hidden.dtype)
                if hidden_grad is not None:
                    hidden_grad[chunk] += matmul(logits_grad, head[at])
                if weight_grad is not None:
                    add_matmul(weight_grad[at], logits_grad.T, hidden[chunk])
            tiles.clear()

        if in_place:
            weight.grad, weight_grad = weight_grad, None
        pairs = ((hidden_grad, hidden), (weight_grad, weight))
        ctx.save_for_backward(*(None if grad is None else grad.to(of.dtype) for grad, of in pairs))
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if each is None else each * grad for each in ctx.saved_tensors]
        return *gradients, None, None, None, None, None, None


class _Tile:
    """Some tokens' logits over a part of the vocabulary, kept as `exp(logit - peak)`."""

    def __init__(self, hidden: Tensor, head: Tensor, ids: Tensor) -> None:
        logits = matmul(hidden, head.T).to(wide(hidden.dtype))
        self._ids = ids.clamp(0, len(head) - 1)[:, None]
        self._is_here = self._ids == ids[:, None]
        self.picked = logits.gather(1, self._ids).where(self._is_here, 0)
        self._peak = logits.amax(1, keepdim=True)
        self._odds = logits.sub_(self._peak).exp_()
        self.log_total = self._odds.sum(1, keepdim=True).log_().add_(self._peak)

    def gradient(self, log_total: Tensor, slopes: Tensor) -> Tensor:
        """`slopes * (one_hot - probabilities)`, which uses the tile up."""
        self._odds *= -slopes * (self._peak - log_total).exp()
        return self._odds.scatter_add_(1, self._ids, slopes * self._is_here)


def _combined(parts: list[tuple[Tensor, Tensor]], shard: VocabularyShard | None) -> Tensor:
    """Each token's log of the sum of exp(logit), and its target's logit, over the vocabulary."""

    def over_first(both: Tensor) -> Tensor:
        return torch.stack([both[:, 0].logsumexp(0), both[:, 1].sum(0)])

    here = over_first(torch.stack([torch.stack(part) for part in parts]))
    if shard is None:
        return here
    everywhere = here.new_empty(shard.group.size(), *here.shape)
    compat.all_gather(everywhere, here[None], group=shard.group)
    return over_first(everywhere)


def _even_parts(count: int, most: int) -> list[slice]:
    size = -(-count // -(-count // most)) if count else 1
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
