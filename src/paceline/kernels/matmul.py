"""Matrix products outside autograd, by the fastest routine that the device has."""

import itertools
import statistics
import time

import torch
from torch import Tensor

from paceline.runtime import cpu

# The largest product that is made only to be added to something, on a CPU (True) and elsewhere.
_PRODUCT_ELEMENTS = {True: 1 << 21, False: 1 << 28}


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return cpu.onednn_matmul(a, b) if _suits_onednn(a, b) else a @ b


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total += a @ b`, where `total` may have a wider type."""
    if total.dtype == a.dtype and not _suits_onednn(a, b):
        return total.addmm_(a, b)
    rows = max(_PRODUCT_ELEMENTS[a.is_cpu] // b.shape[1], 1)
    for part, a_part in zip(total.split(rows), a.split(rows), strict=True):
        part += matmul(a_part, b)
    return total


def cpu_matmul_rate(dtype: torch.dtype, seconds: float = 0.5) -> float:
    """The median FLOP/s of a large product, on this process's threads."""
    size = 1024 if dtype == torch.float32 or cpu.is_fast_at_bf16() else 256
    a, b = torch.ones(2, size, size, dtype=dtype)
    times = [time.perf_counter()]
    while times[-1] - times[0] < seconds or len(times) < 4:
        matmul(a, b.T)
        times.append(time.perf_counter())
    return 2 * size**3 / statistics.median(end - start for start, end in itertools.pairwise(times))


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        a.is_cpu
        and a.dtype == torch.float32
        and a.shape[0] * b.numel() >= 1 << 22  # enough to repay compiling a kernel for the shape
        and (b.is_contiguous() or b.T.is_contiguous())
        and cpu.prefers_onednn()
    )
