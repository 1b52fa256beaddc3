"""PyTorch's FlashAttention 2 over packed rows. Importing it imports the compiler, which is slow."""

import inspect
from typing import Any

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
