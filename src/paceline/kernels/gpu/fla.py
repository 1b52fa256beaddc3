"""Calling the Triton kernels of flash-linear-attention (`fla-core`) on packed documents."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from paceline.runtime.backend import on_device


def documents(lengths: Sequence[int], device: torch.device) -> dict[str, Tensor]:
    """The arguments that give the documents' bounds. With those on the host, it need not sync."""
    return _documents(tuple(lengths), device)


@lru_cache(64)  # the library keeps its own tables for as long as it is given the same tensors
def _documents(lengths: tuple[int, ...], device: torch.device) -> dict[str, Tensor]:
    bounds = np.cumsum([0, *lengths])
    return {"cu_seqlens": on_device(bounds, device), "cu_seqlens_cpu": torch.from_numpy(bounds)}


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    """Run `function` again and then backward. The library's passes are public only as a pair."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        return [*torch.autograd.grad(function(*leaves), leaves, grad)]
