"""What a collective moved, and what a matmul was given, from their events' arguments."""

import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from paceline.diagnose.traces.parsing import Arguments

COMMUNICATION = re.compile(r"(?i)[nr]ccl|msccl")
DETAILED = re.compile(
    r"(?i)[nr]ccl|^gloo:|^record_param_comms$|^aten::(?:add|b|badd|_scaled_)?b?mm$|^aten::cudnn_conv"
)

_VALUE_BYTES = {"double": 8, "long": 8, "float8": 1, "half": 2, "16": 2, "short": 2}
_VALUE_BYTES |= {"byte": 1, "char": 1, "bool": 1}
_KINDS = (
    "reduce_scatter",
    "all_reduce",
    "all_gather",
    "all_to_all",
    "send_recv",
    "broadcast",
    "barrier",
    "gather",
    "scatter",
    "reduce",
    "send",
    "recv",
)
_MOST_VALUES = 1 << 50


class Detail(NamedTuple):
    sent_bytes: int = 0
    received_bytes: int = 0
    collective: str = ""
    group: str = ""
    group_size: int = 0
    shapes: tuple[tuple[int, ...], ...] = ()
    dtype: str = ""
    source: int | None = None
    target: int | None = None
    """The rank that a receive is from, and that a send is to."""
    sequence: int | None = None
    """Its number in its group, which for a collective is the same on all members."""


def detail_of(given: Arguments) -> Detail:
    if given.collective is None:
        return _of_inputs(bytes(given.dims), bytes(given.types))
    size = _value_bytes(str(given.dtype))
    sent, received, ranks = map(_count, (given.sent, given.received, given.group_size))
    group = "" if given.group is None else str(given.group)
    numbers = (given.source, given.target, given.sequence)
    source, target, sequence = (x if x == _count(x) else None for x in numbers)
    detail = Detail(sent * size, received * size, str(given.collective), group, ranks)
    return detail._replace(source=source, target=target, sequence=sequence)


def collective_kind(name: str) -> str:
    """One spelling for NCCL's kernels, gloo's work and PyTorch's calls."""
    letters = re.sub(r"[^a-z]", "", name.lower())
    return next((kind for kind in _KINDS if kind.replace("_", "") in letters), "collective")


@lru_cache(maxsize=4096)
def _of_inputs(dims: bytes, types: bytes) -> Detail:
    shapes, dtype = list[tuple[int, ...]](), ""
    with suppress(ValueError, RecursionError):
        given = msgspec.json.decode(dims, type=list[list[Any]])
        shapes = [tuple(map(_count, each[:8])) for each in given[:4] if each]
        dtype = (msgspec.json.decode(types, type=list[str]) or [""])[0].removeprefix("c10::")
    values = min(math.prod(shapes[0]), _MOST_VALUES) if shapes else 0
    return Detail(values * _value_bytes(dtype), shapes=tuple(shapes), dtype=dtype)


def _value_bytes(dtype: str) -> int:
    return next((size for word, size in _VALUE_BYTES.items() if word in dtype.lower()), 4)


def _count(value: Any) -> int:
    return value if isinstance(value, int) and 0 <= value < _MOST_VALUES else 0
