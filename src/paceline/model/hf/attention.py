"""Plug Paceline's packed or paged attention into transformers' attention interface.

The model asks for a mask as usual, and gets an object that carries the batch's attention function
to each layer. A model that needs more than a causal mask or a window fails on that object, and so
is found out when it is probed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from paceline.model.forward_batch import Attend

NAME = "paceline"
_FAR = 1 << 20
_WITHOUT_EFFECT = {"is_causal", "output_attentions", "position_ids", "sliding_window", "use_cache"}
_WITHOUT_EFFECT |= {"output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"}

_current = ContextVar[Attend]("attend")


class _Mask:
    def __init__(self, attend: Attend, window: int | None) -> None:
        self.attend, self.window = attend, window


@cache
def register() -> str:
    """Make the implementation known to transformers, and return its name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    return NAME


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    token = _current.set(attend)
    try:
        yield
    finally:
        _current.reset(token)


def _mask(mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    last, zero = local_size or _FAR, torch.tensor(0)
    queries, keys = torch.tensor([[0, last, last, last], [1, 0, 1, last]])
    if mask_function(zero, zero, queries, keys).tolist() != [False, not local_size, True, True]:
        raise NotImplementedError("the mask is neither causal nor a sliding window")
    return _Mask(_current.get(), local_size)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim). `s_aux` are the sinks."""
    if unknown := {name for name, x in options.items() if x is not None} - _WITHOUT_EFFECT:
        raise NotImplementedError(f"attention is given {min(unknown)}")
    (q,), (k,), (v,) = (each.transpose(1, 2).to(value.dtype) for each in (query, key, value))
    width, v_width, scale = max(q.shape[2], v.shape[2]), v.shape[2], scaling or q.shape[2] ** -0.5
    q, k, v = (x if x.shape[2] == width else pad(x, (0, width - x.shape[2])) for x in (q, k, v))
    q = q if (factor := round(scale * width**0.5, 12)) == 1 else q * factor
    with torch.autocast(q.device.type, enabled=False):
        sinks = None if s_aux is None else s_aux.to(q.dtype)
        output = attention_mask.attend(q, k, v, attention_mask.window, sinks)
    return output[None, :, :, :v_width].contiguous(), None
