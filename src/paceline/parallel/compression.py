"""ZeRO++'s quantized collectives (arXiv 2306.10209), as custom collectives for FSDP.

Each has two hops: one within a node, and one between the ranks with the same local rank. So a
shard crosses the network to another node once, however many ranks that node has.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from paceline.parallel.collectives import plain_all_gather, plain_all_to_all
from paceline.runtime import compat
from paceline.runtime.fsdp import AllGather, Allocating, ReduceScatter

BLOCK = 64  # values to each bf16 scale
_SCALE_BYTES = 2


@dataclass(frozen=True)
class _TwoHops(Allocating):
    within: ProcessGroup
    across: ProcessGroup


class QuantizedGather(_TwoHops, AllGather):
    """qwZ: weights travel as int8. Their owners use the rounded values too, so all ranks agree."""

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        if group.size() != self.within.size() * self.across.size():
            # This is the gather of the secondary shards, which were rounded on the way forward.
            return compat.all_gather(output_tensor, input_tensor, group=group, async_op=async_op)
        from_nodes = plain_all_gather(quantize(input_tensor, 8)[None], self.across)
        by_local_rank = plain_all_gather(from_nodes[None], self.within)
        values = dequantize(by_local_rank, 8, len(input_tensor)).transpose(0, 1)
        output_tensor.view(values.shape).copy_(values)
        return None


@dataclass(frozen=True)
class QuantizedReduce(_TwoHops, ReduceScatter):
    """qgZ: sums are taken in fp32, so a gradient is rounded twice and not once for each rank."""

    bits: int

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        nodes, local_ranks = self.across.size(), self.within.size()
        by_local_rank = input_tensor.view(nodes, local_ranks, -1).transpose(0, 1)
        # Links within a node are fast, so that hop keeps 8 bits.
        node_sum = _sum_parts(by_local_rank, self.within, 8)
        output_tensor.copy_(_sum_parts(node_sum, self.across, self.bits))


def _sum_parts(parts: Tensor, group: ProcessGroup, bits: int) -> Tensor:
    """Send rank r `parts[r]`, and sum what arrives. This rank's own part is not rounded."""
    if group.size() == 1:
        return parts[0]
    received = dequantize(plain_all_to_all(quantize(parts, bits), group), bits, parts.shape[-1])
    received[group.rank()] = parts[group.rank()]
    return received.sum(0)


def quantize(values: Tensor, bits: int) -> Tensor:
    """(..., n) to int8 or int4 bytes (..., blocks, size). A block that is not finite stays so."""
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
