"""Matrix products outside autograd, by the fastest routine that the device has."""

import torch
from torch import Tensor

from paceline.kernels.dispatch import opaque
from paceline.runtime import compat, cpu

# The largest product that is made only to be added to something, on a CPU (True) and elsewhere.
_PRODUCT_ELEMENTS = {True: 1 << 21, False: 1 << 28}


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _cpu_matmul(a, b)[0] if a.is_cpu else a @ b


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total += a @ b`, where `total` may have a wider type."""
    if total.dtype == a.dtype and not (_suits_onednn(a, b) or _is_emulated(a)):
        return total.addmm_(a, b)
    if total.dtype == torch.float32 and compat.has_widening_matmul(a):
        return torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    rows = max(_PRODUCT_ELEMENTS[a.is_cpu] // b.shape[1], 1)
    for part, a_part in zip(total.split(rows), a.split(rows), strict=True):
        part += matmul(a_part, b)
    return total


@opaque(lambda a, b: [a @ b])
def _cpu_matmul(a: Tensor, b: Tensor) -> list[Tensor]:
    if _is_emulated(a):
        return [matmul(a.float(), b.float()).to(a.dtype)]
    if _is_thin(a, b):
        return [cpu.thin_matmul(a, b)]
    return [cpu.onednn_matmul(a, b) if _suits_onednn(a, b) else a @ b]


def _is_emulated(a: Tensor) -> bool:
    """Such a product is ten times faster in fp32, which is what its sums are taken in anyway."""
    return a.is_cpu and a.dtype == torch.bfloat16 and not cpu.is_fast_at_bf16()


def _is_thin(a: Tensor, b: Tensor) -> bool:
    """A few rows by a large weight, as in decoding."""
    return (
        a.shape[0] in cpu.thin_rows()
        and a.dtype == torch.float32
        and b.stride(0) == 1
        and b.numel() >= 1 << 16
    )


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        a.is_cpu
        and a.dtype == torch.float32
        and a.shape[0] * b.numel() >= 1 << 22  # enough to repay compiling a kernel for the shape
        and (b.is_contiguous() or b.T.is_contiguous())
        and cpu.prefers_onednn(a.shape[0] <= 128 and a.is_contiguous() and b.T.is_contiguous())
    )
