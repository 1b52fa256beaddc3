"""The gradients and the 16-bit copies of trained weights that FSDP does not manage."""

import itertools
from collections.abc import Iterable

import torch
from torch import nn

from paceline.runtime import compat

_ALIGNMENT = 64  # elements, so that each gradient starts on a multiple of 128 bytes


class LocalState:
    """Gradient buffers and 16-bit weight copies, allocated once to avoid fragmentation.

    A weight's copy is its attribute `compute_copy`. The optimizer writes it with the weight, and
    `refresh_copies` brings it up to date after any other change.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        gradient_dtype: torch.dtype,
        compute_dtype: torch.dtype | None,
    ) -> None:
        """Without a `compute_dtype`, there are no copies."""
        weights = list(parameters)
        sizes = [-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in weights]
        device = weights[0].device if weights else None
        self.gradients = torch.zeros(sum(sizes), dtype=gradient_dtype, device=device)
        """One flat buffer of all the gradients."""
        self._versions: dict[nn.Parameter, int | None] = {}
        for weight, start in zip(weights, itertools.accumulate(sizes, initial=0), strict=False):
            weight.grad_dtype = gradient_dtype
            # `data` gives it a version of its own, which a change of another gradient leaves alone.
            weight.grad = self.gradients[start : start + weight.numel()].view_as(weight).data
            if compute_dtype not in (None, weight.dtype):
                weight.compute_copy = torch.empty_like(weight.data, dtype=compute_dtype)  # type: ignore[attr-defined]
                self._versions[weight] = None

    def refresh_copies(self) -> None:
        for weight, version in self._versions.items():
            if version != compat.version(weight):
                weight.compute_copy.copy_(weight.detach())  # type: ignore[attr-defined]
                self._versions[weight] = compat.version(weight)
