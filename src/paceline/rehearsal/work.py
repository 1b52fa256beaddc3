"""What one operator's call costs a GPU: its launches, its FLOPs and its bytes."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from paceline.kernels.dispatch import KERNELS
from paceline.measure.counting import moved_bytes
from paceline.runtime import fake
from paceline.runtime.dispatch import tensors_in
from paceline.spec.model.mixers import visible_pairs

_THIN = 64
"""A matmul is thin, and counts with the rest, if one of its sizes is at most this."""

_BACKWARD_ATTENTION = 2.5  # its four matmuls, and the scores once more
_MATMULS = {
    **dict.fromkeys(["mm", "bmm", "_scaled_mm"], ("self", "mat2")),
    **dict.fromkeys(["_grouped_mm", "_scaled_grouped_mm"], ("self", "mat2")),
    **dict.fromkeys(["addmm", "addmm_"], ("mat1", "mat2")),
    "grouped_matmul": ("a", "b"),
}

Uploads = Mapping[UntypedStorage, NDArray[np.generic]]


class Work(NamedTuple):
    name: str
    part: Literal["matmul", "attention", "other"] = "other"
    launches: int = 1
    flops: float = 0
    bytes: float = 0
    operand_bytes: int = 2
    """The bytes of an element that it multiplies, which set the rate of its FLOPs."""
    workspace_bytes: int = 0
    """The bytes that it allocates and frees internally."""


def work_of(func: Any, named: Mapping[str, Any], result: Any, uploads: Uploads) -> Work | None:
    """The cost of a call, or None for an operator that launches nothing, such as a view."""
    name, tensors = func.overloadpacket.__name__, list(tensors_in(named, result))
    if func.namespace == "c10d":
        return Work(name.strip("_"))
    if not (moved := moved_bytes(func, named, result)):
        return None
    if all(each.device != fake.DEVICE for each in tensors):
        return None
    if any(each.device != fake.DEVICE and each.ndim for each in tensors):
        return Work("copy to or from the host")
    if "query" in named:
        return _attention(name, named, uploads)
    launches = KERNELS[name].launches(*named.values()) if func.namespace == "paceline" else 1
    if name not in _MATMULS:
        return Work(name, launches=launches, bytes=moved)
    a, b = (named[each] for each in _MATMULS[name])
    is_large = min(*a.shape[-2:], b.shape[-1]) > _THIN
    flops = 2 * a.numel() * b.shape[-1]
    return Work(name, "matmul" if is_large else "other", launches, flops, moved, a.itemsize)


def _attention(name: str, named: Mapping[str, Any], uploads: Uploads) -> Work:
    """Attention's cost, from the pairs of tokens that are not masked."""
    query, key, is_backward = named["query"], named["key"], "backward" in name
    if "cu_seq_q" in named:
        reach = named["window_size"][0]
        window = None if reach < 0 else reach + 1
        lengths = (np.diff(uploads[named[x].untyped_storage()]) for x in ("cu_seq_q", "cu_seq_k"))
        pairs = query.shape[1] * sum(
            visible_pairs(keys, window) - visible_pairs(keys - queries, window)
            for queries, keys in zip(*(each.tolist() for each in lengths), strict=True)
        )
    elif named.get("is_causal"):
        pairs = query.shape[:2].numel() * visible_pairs(query.shape[2], None)
    else:
        pairs = query.shape[:3].numel() * key.shape[2]
    flops = 4 * query.shape[-1] * pairs * (_BACKWARD_ATTENTION if is_backward else 1)
    workspace = _backward_workspace(query, key) if is_backward else 0
    return Work(name, "attention", 1, flops, 0, query.itemsize, workspace)


def _backward_workspace(query: Tensor, key: Tensor) -> int:
    """FlashAttention 2 sums Q's gradient in fp32, and makes K's and V's for every query head."""
    group = query.shape[1] // key.shape[1]
    return query.numel() * torch.float32.itemsize + 2 * group * key.nbytes * (group > 1)
