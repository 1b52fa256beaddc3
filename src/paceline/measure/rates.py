"""Time the basic operations of a device."""

import statistics
import time
from collections.abc import Callable

import torch

from paceline.kernels.attention import PackedAttention
from paceline.kernels.flash_attention import choose_attention
from paceline.kernels.matmul import matmul
from paceline.runtime.backend import backend_of
from paceline.spec.model.mixers import visible_pairs


def time_s(action: Callable[[], object], device: torch.device, seconds: float) -> float:
    """The median time of the calls that fill `seconds`, after one to warm up."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        action()
        backend_of(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.5) -> float:
    """FLOP/s of a large product. Its values are random, since zeros draw less power."""
    size = 1024 if backend_of(device).kind == "cpu" else 8192
    a, b = _random(device, dtype, 2, size, size)
    return 2 * a.numel() * size / time_s(lambda: matmul(a, b.T), device, seconds)


def memory_rate(device: torch.device, seconds: float = 0.5) -> float:
    """Bytes read and written each second, in a copy that is too large for the caches."""
    a, b = torch.ones(2, 1 << (24 if backend_of(device).kind == "cpu" else 27), device=device)
    return 2 * int(a.nbytes) / time_s(lambda: a.copy_(b), device, seconds)


def attention_rate(
    device: torch.device, dtype: torch.dtype, softmax_flops: float, seconds: float
) -> float:
    """FLOP/s of causal attention's two passes, as the cost model counts its work."""
    length, heads, width = (512, 8, 64) if backend_of(device).kind == "cpu" else (4096, 64, 128)
    q, k, v = (each.requires_grad_() for each in _random(device, dtype, 3, length, heads, width))
    kernels = choose_attention(device, dtype, (heads, heads, width))
    attend = PackedAttention([length], device, kernels=kernels)
    taken = time_s(lambda: torch.autograd.grad(attend(q, k, v), (q, k, v), q), device, seconds)
    pairs = visible_pairs(length, None)
    return 3.5 * heads * (4 * width * pairs + softmax_flops * (pairs + 128 * length)) / taken


def _random(device: torch.device, dtype: torch.dtype, *shape: int) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(shape, generator=generator, device=device, dtype=dtype).unbind()
