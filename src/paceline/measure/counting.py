"""Count the FLOPs and bytes of each operator as it runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import flop_registry

from paceline.runtime import fake
from paceline.runtime.dispatch import (
    TorchDispatchMode,
    named_arguments,
    tensors_in,
    written_arguments,
)
from paceline.spec.model.mixers import visible_pairs

_MOVE_NOTHING = {"_unsafe_view", "wait_tensor", "lift_fresh", "set_", "resize_", "record_stream"}
_READ_NOTHING = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITE = {"copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"}
_READ_SOME_ROWS = {"embedding", "index_select", "gather", "index"}
_CHANGE_SOME_ROWS = {"index_add_": 3, "scatter_add_": 3, "index_put_": 3, "index_copy_": 2}
"""Operators that change only some rows, with their number of passes over those rows."""


class Counting(TorchDispatchMode):
    """Reports operators' FLOPs and bytes. Only matmuls, convolutions and attention have FLOPs."""

    def __init__(self, report: Callable[[int, int], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._report = report

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here as operators on the local shards
        result = func(*args, **(kwargs or {}))
        outputs = list(tensors_in(result))
        # DTensor works out an operator's global shapes by running it on fake tensors.
        is_fake = any(map(fake.is_fake, outputs[:1]))
        named = named_arguments(func, args, kwargs or {})
        if not is_fake and (moved := moved_bytes(func, named, result)):
            name = func.overloadpacket.__name__
            self._report(_flops(func, name, args, kwargs or {}, result), moved)
        return result


def moved_bytes(func: Any, named: Mapping[str, Any], result: Any) -> int:
    """The bytes of a call's arguments and results. One that is changed in place counts twice.

    Of a table that is indexed, only the rows that are touched count.
    """
    name, written = func.overloadpacket.__name__, written_arguments(func)
    if func.is_view or name in _MOVE_NOTHING or "empty" in name:
        return 0
    if name in _CHANGE_SOME_ROWS:
        return _CHANGE_SOME_ROWS[name] * _bytes([*tensors_in(named)][-1])
    changed = list(tensors_in([named.get(each) for each in written]))
    made = [x for x in tensors_in(result) if not any(x is each for each in changed)]
    if name in _READ_SOME_ROWS or name in _READ_NOTHING:
        return sum(map(_bytes, made)) * (2 if name in _READ_SOME_ROWS else 1)
    is_overwritten = name in _OVERWRITE or (
        isinstance(beta := named.get("beta"), int | float) and beta == 0
    )
    unread = {"out", "into", *written * is_overwritten}
    read = tensors_in([each for key, each in named.items() if key not in unread])
    return sum(map(_bytes, (*read, *changed, *made)))


def _bytes(tensor: Tensor) -> int:
    """A tensor's bytes, counting an expanded one's storage only once."""
    if tensor.is_sparse:
        return tensor._values().nbytes
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _flops(
    func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> int:
    if "attention" in name and any(each.name == "query" for each in func._schema.arguments):
        given = named_arguments(func, args, kwargs)
        return _attention_flops(given) * (2 if "backward" in name else 1)
    if name == "addmm_":
        return int(2 * args[1].numel() * args[2].shape[1])
    if name == "_linear_pointwise":
        return int(2 * args[0].numel() * args[1].shape[0])
    if name.startswith("mkldnn_rnn_layer"):  # an LSTM's two matrices meet every position
        weights = args[1].numel() + args[2].numel()
        return int(2 * args[0].shape[:-1].numel() * weights * (2 if "backward" in name else 1))
    if name == "_grouped_mm":
        return int(2 * args[0].numel() * args[1].shape[-1])
    formula = flop_registry.get(func.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _attention_flops(given: Mapping[str, Any]) -> int:
    """Attention's forward FLOPs, for the pairs of tokens that are not masked."""
    query, key, value = given["query"], given["key"], given["value"]
    channels = query.shape[-1] + value.shape[-1]
    is_causal = bool(given.get("is_causal"))
    if (cu_seqlens := given.get("cum_seq_q")) is not None and query.ndim == 3:  # packed documents
        left = given.get("window_size_left")
        window = None if left is None or left < 0 else left + 1
        lengths = cu_seqlens.diff().tolist()
        pairs = sum(visible_pairs(n, window) if is_causal else n * n for n in lengths)
        return int(2 * channels * query.shape[1] * pairs)
    queries, keys = query.shape[-2], key.shape[-2]
    mask = given.get("attn_mask", given.get("attn_bias"))
    if mask is not None:
        visible = mask > torch.finfo(mask.dtype).min
        return int(2 * channels * visible.expand(*query.shape[:-1], keys).sum())
    pairs = visible_pairs(queries, keys) if is_causal else queries * keys
    return int(2 * channels * query.shape[:-2].numel() * pairs)
