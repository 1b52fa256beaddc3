"""Matrix products outside autograd, by the fastest routine that the device has."""

import time

import torch
from torch import Tensor

from paceline.runtime import cpu


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return cpu.onednn_matmul(a, b) if _suits_onednn(a, b) else a @ b


def add_matmul(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b` in the type of `total`, whose memory it may reuse."""
    if total is None:
        return matmul(a, b)
    if total.dtype != a.dtype:
        return total.add_(matmul(a, b))
    return cpu.onednn_matmul(a, b, total) if _suits_onednn(a, b) else total.addmm_(a, b)


def cpu_matmul_rate(dtype: torch.dtype, seconds: float = 0.5) -> float:
    """FLOP/s of the fastest of many large products, on this process's threads."""
    size = 1024 if dtype == torch.float32 or cpu.is_fast_at_bf16() else 256
    a, b = torch.ones(2, size, size, dtype=dtype)
    fastest, deadline = float("inf"), time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        matmul(a, b.T)
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * size**3 / fastest


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    # oneDNN compiles a kernel for each new shape, which a small product does not repay.
    is_large = a.shape[0] * b.numel() >= 1 << 22
    return is_large and a.is_cpu and a.dtype == torch.float32 and cpu.prefers_onednn()
