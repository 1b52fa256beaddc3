"""Frozen weights in 8 or 4 bits, with a bf16 scale for each block of 64 along a row.

The 4-bit levels are QLoRA's NormalFloat (arXiv 2305.14314). A quantized row holds its codes and
then its scales, so any rows of a quantized matrix are one too.
"""

from functools import cache, lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.dispatch import kernel, opaque
from paceline.runtime.backend import on_device

BLOCK = 64
_ROW_ALIGNMENT_BYTES = 16


def _normal_levels() -> list[float]:
    """Quantiles of a normal distribution: seven below 0, 0 itself, and eight above it."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (
        [NormalDist().inv_cdf(0.5 + (top - 0.5) * step / count) for step in range(count + 1)]
        for count in (7, 8)
    )
    return [each / above[-1] for each in (*(-each for each in below[:0:-1]), *above)]


LEVELS = {4: _normal_levels(), 8: [(code - 128) / 127 for code in range(256)]}
"""What each code stands for, in units of its block's scale."""


class Quantization(NamedTuple):
    """How some columns of a matrix are quantized. Blocks count from the whole matrix's edge."""

    bits: int
    first: int
    width: int

    @property
    def columns(self) -> range:
        """The columns of the whole blocks that hold them."""
        end = self.first + self.width
        return range(self.first - self.first % BLOCK, end + -end % BLOCK)

    @property
    def row_bytes(self) -> int:
        size = len(self.columns) * self.bits // 8 + 2 * len(self.columns) // BLOCK
        return size + -size % _ROW_ALIGNMENT_BYTES

    def quantize(self, values: Tensor, into: Tensor) -> None:
        """Quantize `values` (rows, `columns` as far as the matrix has them) into `into`."""
        padded = torch.nn.functional.pad(values, (0, len(self.columns) - values.shape[1]))
        quantized = _quantized(padded, self.bits)
        into.view(torch.uint8).zero_()[:, : quantized.shape[1]] = quantized

    def dequantize(self, quantized: Tensor, dtype: torch.dtype) -> Tensor:
        width, quantized = len(self.columns), quantized.detach().view(torch.uint8)
        size, levels = width * self.bits // 8, _levels(self.bits, quantized.device)
        scales = quantized.view(torch.bfloat16)[:, size // 2 :][:, : width // BLOCK]
        (blocks,) = dequantize_rows(quantized[:, :size], scales, levels, dtype)
        return blocks[:, self.first % BLOCK :][:, : self.width]


def compute_copy(weight: Tensor) -> Tensor:
    """The 16-bit copy of an fp32 master weight, if it has one, or else the weight."""
    copy: Tensor = getattr(weight, "compute_copy", weight)
    return copy


def values_of(weight: Tensor, quantization: Quantization | None, like: Tensor) -> Tensor:
    """The weight as a plain matrix, in the type of `like`."""
    weight = compute_copy(weight)
    if quantization is None and weight.dtype == like.dtype:
        return weight
    fields = [*quantization] if quantization is not None else []
    values: Tensor = _converted(weight, fields, like)[0]
    return values


# Seeing the same conversion in both passes, a compiler would keep its result from one to the other.
@opaque(lambda x, fields, like: [like.new_empty(x.shape[0], fields[2] if fields else x.shape[1])])
def _converted(weight: Tensor, quantization: list[int], like: Tensor) -> list[Tensor]:
    if quantization:
        return [Quantization(*quantization).dequantize(weight, like.dtype)]
    return [weight.to(like.dtype)]


def _quantized(values: Tensor, bits: int) -> Tensor:
    blocks, levels = values.unflatten(1, (-1, BLOCK)), values.new_tensor(LEVELS[bits])
    scales = blocks.abs().amax(2, keepdim=True).bfloat16()
    codes = torch.bucketize((blocks / scales).nan_to_num_(0), (levels[1:] + levels[:-1]) / 2)
    codes = codes.flatten(1).to(torch.uint8)
    if bits == 4:
        codes = codes[:, 1::2] << 4 | codes[:, ::2]
    return torch.cat([codes, scales.flatten(1).view(torch.uint8)], 1)


@kernel(shared=["levels"])
def dequantize_rows(
    codes: Tensor, scales: Tensor, levels: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    if len(levels) == 16:
        codes = torch.stack([codes & 15, codes >> 4], 2)
    blocks = levels[codes.long()].view(*scales.shape, BLOCK)
    return [(blocks * scales[..., None]).flatten(1).to(dtype)]


@dequantize_rows.on_cpu
def _dequantize_rows(
    codes: Tensor, scales: Tensor, levels: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    table = _pairs(levels) if len(levels) == 16 else levels
    values = table.index_select(0, codes.int().flatten()).view(torch.float32)
    return [values.view(*scales.shape, BLOCK).mul_(scales[..., None]).flatten(1).to(dtype)]


@lru_cache(1)  # by the tensor's identity, which `_levels` keeps the same
def _pairs(levels: Tensor) -> Tensor:
    """For each byte, its two fp32 values as one int64, so that they are looked up at once."""
    return torch.cartesian_prod(levels, levels).flip(1).view(torch.int64).flatten()


@cache
def _levels(bits: int, device: torch.device) -> Tensor:
    return on_device(np.array(LEVELS[bits], np.float32), device)
