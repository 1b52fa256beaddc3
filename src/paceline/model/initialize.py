"""Initialize weights from the seed and the tensor's name, independently of sharding."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from paceline.model.slices import TensorSlice

_BLOCK_ELEMENTS = 1 << 18  # each block of rows has a random stream of its own


def initialize(shard: TensorSlice, into: Tensor, seed: int, std: float) -> None:
    if (role := shard.param.role) in ("norm", "bias", "lora_b"):
        into.fill_(role == "norm")
        return
    (rows, columns), width = shard.region, shard.param.shape[1]
    name = int.from_bytes(hashlib.sha256(shard.name.encode()).digest()[:16])
    height = max(_BLOCK_ELEMENTS // width, 1)
    for top in range(rows.start - rows.start % height, rows.stop, height):
        start, stop = max(top, rows.start), min(top + height, rows.stop)
        generator = np.random.default_rng([seed, name, top])
        if role != "lora_a":
            block = generator.standard_normal((stop - top, width), np.float32) * std
        else:  # as PyTorch starts a linear layer, and so PEFT an adapter
            block = (generator.random((stop - top, width), np.float32) * 2 - 1) * width**-0.5
        part = torch.from_numpy(block[start - top :, columns.start : columns.stop])
        into[start - rows.start : stop - rows.start].copy_(part)
