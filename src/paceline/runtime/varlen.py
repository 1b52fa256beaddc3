"""PyTorch's FlashAttention 2 over packed rows. Importing it imports the compiler, which is slow."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# PyTorch 2.11 takes grouped queries without being told.
_GROUPED = dict.fromkeys({"enable_gqa"} & inspect.signature(varlen_attn).parameters.keys(), True)


def attention(q: Tensor, k: Tensor, v: Tensor, *sizes: Any, window: int | None) -> Tensor:
    """Causal attention. `sizes` are both `cu_seqlens` and both `max_seqlen`."""
    options = {"window_size": (-1 if window is None else window - 1, 0), **_GROUPED}
    output = varlen_attn(q, k, v, *sizes, **options)  # type: ignore[arg-type]
    assert isinstance(output, Tensor)
    return output


def forward(q: Tensor, k: Tensor, v: Tensor, sizes: Any, window: int | None) -> list[Tensor]:
    """Its forward pass alone: the output, the logsumexp (heads, tokens), and an RNG state."""
    options = {"window_size": [-1 if window is None else window - 1, 0], **_GROUPED}
    return [*torch.ops.torch_attn._varlen_attn(q, k, v, *sizes, True, **options)]


def backward(saved: Any, rng_state: Tensor, sizes: Any, window: int | None) -> list[Tensor]:
    """The gradients of Q, K and V, from (the output's gradient, q, k, v, output, logsumexp)."""
    operator, reach = torch.ops.torch_attn._varlen_attn_backward, window - 1 if window else -1
    return [*operator(*saved, *sizes, True, rng_state, window_size=[reach, 0])]
