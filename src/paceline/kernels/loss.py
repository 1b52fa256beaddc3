"""The output layer and the loss in one pass, which never holds all the logits.

The logits are made a chunk of tokens at a time. The loss of a token depends on its own
log-probability alone, so the chunk's gradients can be formed at once and its logits dropped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.kernels.function import Function, wide
from paceline.kernels.gradients import GradientSink
from paceline.kernels.matmul import add_matmul, matmul

TokenLoss = Callable[[Tensor, slice], Tensor]
"""Each token's loss, from the log-probabilities of a chunk and its place among the targets."""

_LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 28}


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
    sink: GradientSink | None = None,
    chunk_tokens: int | None = None,
) -> Tensor:
    """The sum of `token_loss` over the log-probabilities that `hidden @ weight.T` gives `targets`.

    With a `sink`, the gradient of `weight` may be added to `weight.grad` in this call, so the
    result must go into the backward pass unscaled.
    """
    at_once = _LOGITS_AT_ONCE.get(hidden.device.type, _LOGITS_AT_ONCE["cuda"])
    chunks = _even_chunks(len(targets), chunk_tokens or max(at_once // len(weight), 1))
    return _LinearLoss.run(
        hidden, weight, targets, token_loss, chunks, sink, torch.is_grad_enabled()
    )


class _LinearLoss(Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        token_loss: TokenLoss,
        chunks: list[slice],
        sink: GradientSink | None,
        training: bool,
    ) -> Tensor:
        needs_hidden, needs_weight = (training and needed for needed in ctx.needs_input_grad[:2])
        sum_type, head = wide(hidden.dtype), weight.to(hidden.dtype)
        loss = hidden.new_zeros((), dtype=sum_type)
        hidden_grad = torch.empty_like(hidden) if needs_hidden else None
        # Chunks are summed in fp32. If the weight is fp32 too, its own gradient serves for that.
        in_place = needs_weight and sink is not None and weight.dtype == sum_type
        weight_grad = weight.grad if in_place else None
        if needs_weight and weight_grad is None:
            weight_grad = torch.zeros_like(weight, dtype=sum_type)

        for chunk in chunks:
            ids = targets[chunk, None]
            log_probs, odds, total = _softmax(matmul(hidden[chunk], head.T).to(sum_type), ids)
            with torch.enable_grad():
                chunk_loss = token_loss(log_probs.requires_grad_(), chunk).sum()
            loss += chunk_loss.detach()
            if not (needs_hidden or needs_weight):
                continue
            # A log-probability's gradient in the logits is one_hot - odds / total. Each token's
            # factor goes on the narrow side of the matmuls, which saves a pass over the logits.
            (slopes,) = torch.autograd.grad(chunk_loss, log_probs)
            factors = -slopes[:, None] / total
            odds = odds.scatter_add_(1, ids, -total).to(hidden.dtype)
            if hidden_grad is not None:
                hidden_grad[chunk] = matmul(odds, head) * factors
            if weight_grad is not None:
                scaled = (hidden[chunk] * factors).to(hidden.dtype)
                add_matmul(weight_grad, odds.T, scaled)
            del odds  # before the next chunk's are made

        if in_place:
            weight.grad, weight_grad = weight_grad, None
        ctx.save_for_backward(hidden_grad, None if weight_grad is None else weight_grad.to(weight))
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if each is None else each * grad for each in ctx.saved_tensors]
        return *gradients, None, None, None, None, None


def _softmax(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities of `ids`; and all probabilities as `odds / total`, made in place."""
    logits -= logits.amax(1, keepdim=True)
    picked = logits.gather(1, ids)
    total = logits.exp_().sum(1, keepdim=True)
    return (picked - total.log()).squeeze(1), logits, total


def _even_chunks(count: int, most: int) -> list[slice]:
    size = -(-count // -(-count // most)) if count else 1
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
