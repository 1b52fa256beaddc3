"""Context parallelism, as in DeepSpeed-Ulysses (arXiv 2309.14509).

Each rank holds a part of the sequence. Before attention, an all-to-all turns that into a part of
the heads, so each rank sees whole documents and the attention kernel needs no change.
"""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from paceline.kernels.rope import Rotation
from paceline.model.forward_batch import Attend, ForwardBatch
from paceline.parallel.collectives import all_to_all


def apply_context_parallel(batch: ForwardBatch, tokens: slice, group: ProcessGroup) -> None:
    """Restrict `batch`, in place, to this rank's `tokens` of the micro-batch."""
    batch.rotation = Rotation(*(each[tokens] for each in batch.rotation))
    batch.attend = _UlyssesAttention(batch.attend, group)


class _UlyssesAttention:
    def __init__(self, attend: Attend, group: ProcessGroup) -> None:
        self._attend, self._group = attend, group

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        ranks = self._group.size()
        if (repeats := ranks // math.gcd(ranks, k.shape[1])) > 1:
            k, v = (x.unsqueeze(2).expand(-1, -1, repeats, -1).flatten(1, 2) for x in (k, v))
        # Each is (ranks, tokens here, heads there, head_dim), and all three travel together.
        parts = [x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in (q, k, v)]
        received = all_to_all(torch.cat(parts, 2), self._group).flatten(0, 1)
        q, k, v = received.split([part.shape[2] for part in parts], 1)
        mixed = all_to_all(self._attend(q, k, v, window), self._group)
        return mixed.view(ranks, -1, *mixed.shape[1:]).transpose(0, 1).flatten(1, 2)
