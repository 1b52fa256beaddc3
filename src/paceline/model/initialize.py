"""Initialize weights from the seed and the tensor's name, independently of sharding."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from paceline.model.slices import TensorSlice

_BLOCK_ELEMENTS = 1 << 18  # each block of rows has a random stream of its own


def initialize(shard: TensorSlice, into: Tensor, seed: int, std: float) -> None:
    if not isinstance(init := shard.param.init, str):
        into.fill_(init)
        return
    rows, (_, *rest) = shard.region[0], shard.param.shape
    name, width = int.from_bytes(hashlib.sha256(shard.name.encode()).digest()[:16]), math.prod(rest)
    height = max(_BLOCK_ELEMENTS // width, 1)
    for top in range(rows.start - rows.start % height, rows.stop, height):
        start, stop = max(top, rows.start), min(top + height, rows.stop)
        generator, shape = np.random.default_rng([seed, name, top]), (stop - top, *rest)
        if init == "uniform":  # as PyTorch starts a linear layer, and so PEFT an adapter
            block = (generator.random(shape, np.float32) * 2 - 1) * width**-0.5
        elif init == "log_decay":  # as transformers starts Gated DeltaNet
            block = np.log(generator.uniform(0.01, 16, shape).astype(np.float32))
        else:
            block = generator.standard_normal(shape, np.float32) * (std if init == "normal" else 1)
        part = torch.from_numpy(block)[start - top :, *shard.index[1:]]
        into[start - rows.start : stop - rows.start].copy_(part)
