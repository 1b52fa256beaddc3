"""The public losses, which take any leading dimensions, `ignore_index` and a reduction."""

import math
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.kernels.function import Function
from paceline.kernels.functional import as_rows, require_shape
from paceline.kernels.logits import LogitTransform, logit_scores
from paceline.kernels.loss import (
    Head,
    VocabularyShard,
    linear_loss,
    linear_scores,
    negative_log_likelihood,
)
from paceline.runtime import compat
from paceline.runtime.backend import backend_of
from paceline.spec.errors import UserError

Reduction = Literal["mean", "sum", "none"]

IGNORED = -100


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    weights: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORED,
    temperature: float = 1.0,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    inplace: bool = False,
) -> Tensor:
    """The cross-entropy of logits (..., vocabulary) against token ids (...).

    Each token's loss is `weight * (z_loss * logsumexp**2 - log_prob)`. The mean is over the targets
    that are not ignored, and is 0 if there are none. With `inplace`, the backward pass writes the
    gradient over the logits. On a GPU, a target outside the vocabulary gives NaN, since an error
    would have to wait for the device.
    """
    _require_targets(targets, weights, logits, reduction)
    ids, shaping = targets.flatten().long(), _shaping(temperature, soft_cap)
    is_kept = ids != ignore_index
    if not (torch.compiler.is_compiling() or backend_of(ids.device).is_asynchronous):
        _require_within(ids[is_kept], logits.shape[-1])
    scores = logit_scores(as_rows(logits), ids, shaping, inplace)
    losses = negative_log_likelihood(1.0, z_loss)(scores, slice(None))
    losses = losses.where((ids >= 0) & (ids < logits.shape[-1]), torch.nan).where(is_kept, 0)
    return _reduced(losses.view(targets.shape), weights, reduction, is_kept.sum().clamp(min=1))


@compat.disable_compile
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORED,
    temperature: float = 1.0,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T + bias, ...)`, without ever holding all the logits.

    With a `group`, its ranks have the same `hidden`, and consecutive rows of the output layer.
    """
    _require_targets(targets, weights, hidden, reduction)
    require_shape("weight", weight, (*weight.shape[:1], *hidden.shape[-1:]), hidden)
    if bias is not None:
        require_shape("bias", bias, weight.shape[:1], hidden)
    head, vocabulary = Head(weight, bias, _shaping(temperature, soft_cap)), len(weight)
    hidden, ids = as_rows(hidden), targets.flatten().long()
    if torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    if group is not None:
        (head, vocabulary), hidden = _sharded(head, group), _SumGradients.run(hidden, group)
    # Leaving ignored tokens out is worth the one wait for the device that it takes.
    host_ids = ids.cpu()
    kept_rows = (host_ids != ignore_index).nonzero()[:, 0]
    _require_within(host_ids[kept_rows], vocabulary)
    kept_rows, count = kept_rows.to(ids.device, non_blocking=True), max(len(kept_rows), 1)
    if len(kept_rows) < len(ids):
        hidden, ids = hidden.index_select(0, kept_rows), ids[kept_rows]

    is_known = reduction != "none" and (weights is None or not weights.requires_grad)
    # In fp16, gradients that are formed before the loss is scaled would underflow.
    if is_known and hidden.dtype != torch.float16:
        each = 1.0 if weights is None else weights.flatten()[kept_rows]
        token_loss = negative_log_likelihood(each / count if reduction == "mean" else each, z_loss)
        return linear_loss(hidden, head, ids, token_loss, with_logsumexp=bool(z_loss))
    losses = negative_log_likelihood(1.0, z_loss)(linear_scores(hidden, head, ids), slice(None))
    losses = losses.new_zeros(targets.numel()).index_copy(0, kept_rows, losses)
    return _reduced(losses.view(targets.shape), weights, reduction, count)


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = IGNORED,
    temperature: float = 1.0,
    soft_cap: float | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Each target's log-probability under `hidden @ weight.T + bias`, or 0 where it is ignored.

    Any loss can be made of them, and the logits are never all held.
    """
    return -linear_cross_entropy(
        hidden,
        weight,
        targets,
        bias=bias,
        reduction="none",
        ignore_index=ignore_index,
        temperature=temperature,
        soft_cap=soft_cap,
        group=group,
    )


def _require_targets(
    targets: Tensor, weights: Tensor | None, rows: Tensor, reduction: Reduction
) -> None:
    require_shape("targets", targets, rows.shape[:-1], rows)
    if weights is not None:
        require_shape("weights", weights, targets.shape, rows)
    if targets.is_floating_point():
        raise UserError(f"targets must be token ids, and they are {targets.dtype}.")
    if reduction not in get_args(Reduction):
        raise UserError(f"reduction is mean, sum or none, and not {reduction!r}.")


def _require_within(ids: Tensor, vocabulary: int) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise UserError(f"The target {outside[0]} is outside the vocabulary of {vocabulary:,}.")


def _shaping(temperature: float, soft_cap: float | None) -> LogitTransform:
    if not (0 < temperature < math.inf and 0 <= (soft_cap or 0) < math.inf):
        raise UserError(f"temperature and soft_cap must be above 0: {temperature}, {soft_cap}.")
    return LogitTransform(float(temperature), float(soft_cap or 0))


def _sharded(head: Head, group: dist.ProcessGroup) -> tuple[Head, int]:
    """The head as this rank's shard of the group's, and the size of the whole vocabulary."""
    sizes = torch.empty(group.size(), dtype=torch.int64, device=head.weight.device)
    compat.all_gather(sizes, sizes.new_tensor([len(head.weight)]), group=group)
    rows = sizes.tolist()
    shard = VocabularyShard(sum(rows[: group.rank()]), max(rows), group)
    return head._replace(shard=shard), sum(rows)


def _reduced(
    losses: Tensor, weights: Tensor | None, reduction: Reduction, count: Tensor | int
) -> Tensor:
    losses = losses if weights is None else losses * weights
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


class _SumGradients(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None
