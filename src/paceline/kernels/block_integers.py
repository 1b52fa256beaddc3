"""Blockwise int8 and int4 quantization, with a bf16 scale per block, for collectives."""

import torch
from torch import Tensor

BLOCK = 64
_SCALE_BYTES = 2


def quantize(values: Tensor, bits: int) -> Tensor:
    """Quantize (..., n) to bytes (..., blocks, size). A block that is not finite stays so."""
    blocks = torch.nn.functional.pad(values.float(), (0, -values.shape[-1] % BLOCK))
    blocks, top = blocks.unflatten(-1, (-1, BLOCK)), 2 ** (bits - 1) - 1
    scales = (blocks.abs().amax(-1, keepdim=True) / top).bfloat16()
    levels = (blocks / scales).nan_to_num_(0).round_().clamp_(-top, top).add_(top).to(torch.uint8)
    if bits == 4:
        low, high = levels.chunk(2, -1)
        levels = high << 4 | low
    return torch.cat([levels, scales.view(torch.uint8)], -1)


def dequantize(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of each row, in fp32."""
    levels, scales = packed[..., :-_SCALE_BYTES], packed[..., -_SCALE_BYTES:].view(torch.bfloat16)
    if bits == 4:
        levels = torch.cat([levels & 15, levels >> 4], -1)
    return levels.float().sub_(2 ** (bits - 1) - 1).mul_(scales).flatten(-2)[..., :count]
