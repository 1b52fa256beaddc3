"""Context parallelism, as in DeepSpeed-Ulysses (arXiv 2309.14509).

Each rank holds a part of the sequence. Before attention, an all-to-all turns that into a part of
the heads, so each rank sees whole documents and no kernel needs a change. Linear attention's
heads are independent too, and are split in the same way.
"""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from paceline.kernels.rope import Rotation
from paceline.model.forward_batch import Attend, ForwardBatch, Recur
from paceline.parallel.collectives import all_to_all


def apply_context_parallel(batch: ForwardBatch, tokens: slice, group: ProcessGroup) -> None:
    """Restrict `batch`, in place, to this rank's `tokens` of the micro-batch."""
    batch.rotations = {
        kind: Rotation(*(each[tokens] for each in whole)) for kind, whole in batch.rotations.items()
    }
    batch.attend = _UlyssesAttention(batch.attend, group)
    batch.recur = batch.recur and _UlyssesRecurrence(batch.recur, group)


class _UlyssesAttention:
    def __init__(self, attend: Attend, group: ProcessGroup) -> None:
        self._attend, self._group = attend, group

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        ranks = self._group.size()
        if (repeats := ranks // math.gcd(ranks, k.shape[1])) > 1:
            k, v = (x.unsqueeze(2).expand(-1, -1, repeats, -1).flatten(1, 2) for x in (k, v))
        q, k, v = _by_heads([q, k, v], self._group)
        sinks = None if sinks is None else sinks.chunk(ranks)[self._group.rank()]
        return _by_tokens(self._attend(q, k, v, window, sinks), self._group)


class _UlyssesRecurrence:
    def __init__(self, recur: Recur, group: ProcessGroup) -> None:
        self._recur, self._group = recur, group

    def __call__(
        self, qkv: Tensor, conv_weight: Tensor, decay: Tensor, beta: Tensor, sizes: list[int]
    ) -> Tensor:
        group, (heads, width, v_width) = self._group, sizes
        edges = [heads * width, 2 * heads * width]
        *parts, beta = _by_heads([*qkv.tensor_split(edges, 1), beta], group)
        (decay,) = _by_heads([decay], group)  # which has another dtype
        rows = [each.chunk(group.size())[group.rank()] for each in conv_weight.tensor_split(edges)]
        sizes = [heads // group.size(), width, v_width]
        return _by_tokens(
            self._recur(torch.cat(parts, 1), torch.cat(rows), decay, beta, sizes), group
        )


def _by_heads(tensors: list[Tensor], group: ProcessGroup) -> tuple[Tensor, ...]:
    """From (own tokens, all heads, ...) to (all tokens, own heads, ...), in one exchange."""
    parts = [x.unflatten(1, (group.size(), -1)).transpose(0, 1) for x in tensors]
    received = all_to_all(torch.cat(parts, 2), group).flatten(0, 1)
    return received.split_with_sizes([part.shape[2] for part in parts], 1)


def _by_tokens(x: Tensor, group: ProcessGroup) -> Tensor:
    """The inverse of `_by_heads`."""
    mixed = all_to_all(x, group)
    return mixed.view(group.size(), -1, *mixed.shape[1:]).transpose(0, 1).flatten(1, 2)
