"""Causal attention over packed documents, none of which sees another."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from paceline.runtime import compat


class PackedAttention:
    """The attention for one run of tokens, cut into documents of these lengths."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths = lengths
        self._device = device

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """For (tokens, heads, head_dim). A token sees at most `window` tokens, itself included."""
        if q.element_size() == 2 and compat.has_flash_attention(q.device, q.shape[-1]):
            return compat.varlen_attention(q, k, v, self._bounds, max(self._lengths), window)
        if not q.is_cpu:  # with grouped queries, a GPU would fall back on the quadratic kernel
            k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
        # Neighbours of equal length, such as windows of plain text, share one call.
        runs = [(len(list(same)), length) for length, same in itertools.groupby(self._lengths)]
        sizes = [count * length for count, length in runs]
        parts = zip(runs, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
        outputs = [
            _attend(*(x.unflatten(0, run) for x in qkv), window=window) for run, *qkv in parts
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @cached_property
    def _bounds(self) -> Tensor:
        bounds = torch.tensor([0, *itertools.accumulate(self._lengths)], dtype=torch.int32)
        return bounds.to(self._device, non_blocking=True)


def _attend(*qkv: Tensor, window: int | None) -> Tensor:
    """From (documents, length, heads, head_dim) to (tokens, heads, head_dim)."""
    q, k, v = (x.transpose(1, 2) for x in qkv)
    length, mask = q.shape[2], None
    if window is not None and length > window:
        mask = torch.ones(length, length, dtype=torch.bool, device=q.device)
        mask = mask.tril_().triu_(1 - window)
    output = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1]
    )
    return output.transpose(1, 2).flatten(0, 1)
