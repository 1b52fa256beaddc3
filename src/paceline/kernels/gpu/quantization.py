"""Dequantize frozen weights. A program takes some blocks of one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gpu.launching import parts
from paceline.kernels.quantization import BLOCK

_BLOCKS_AT_ONCE = 32


def dequantize_rows(
    codes: Tensor, scales: Tensor, levels: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    rows, blocks = scales.shape
    values = codes.new_empty(rows, blocks * BLOCK, dtype=dtype)
    _dequantize[(rows * parts(blocks, _BLOCKS_AT_ONCE),)](
        *(codes, codes.stride(0), scales, scales.stride(0), levels, values, blocks),
        *(codes.shape[1] // blocks, BLOCK, _BLOCKS_AT_ONCE),
        num_warps=4,
    )
    return [values]


@triton.jit
def _dequantize(
    codes: tl.tensor,
    code_stride: int,
    scales: tl.tensor,
    scale_stride: int,
    levels: tl.tensor,
    values: tl.tensor,
    blocks: int,
    BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    programs = tl.cdiv(blocks, HEIGHT)
    row = (tl.program_id(0) // programs).to(tl.int64)
    block = tl.program_id(0) % programs * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    mask = block < blocks
    code = tl.load(codes + row * code_stride + block * BYTES + tl.arange(0, BYTES), mask, 0)
    if BYTES < BLOCK:
        code = tl.interleave(code & 15, code >> 4)
    scale = tl.load(scales + row * scale_stride + block, mask, 0).to(tl.float32)
    pointers = values + (row * blocks + block) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pointers, tl.load(levels + code.to(tl.int32)) * scale, mask)
