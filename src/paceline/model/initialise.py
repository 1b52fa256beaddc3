"""Fresh weights: a function of the seed and the tensor's name, whatever part of it is asked for."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from paceline.model.pieces import Piece

_BLOCK_ELEMENTS = 1 << 18  # each block of rows has a random stream of its own


def initialise(piece: Piece, into: Tensor, seed: int, std: float) -> None:
    if piece.start in ("ones", "zeros"):
        into.fill_(piece.start == "ones")
        return
    (rows, columns), width = piece.region, piece.full_shape[1]
    name = int.from_bytes(hashlib.sha256(piece.name.encode()).digest()[:16])
    height = max(_BLOCK_ELEMENTS // width, 1)
    for top in range(rows.start - rows.start % height, rows.stop, height):
        start, stop = max(top, rows.start), min(top + height, rows.stop)
        generator = np.random.default_rng([seed, name, top])
        if piece.start == "normal":
            block = generator.standard_normal((stop - top, width), np.float32) * std
        else:  # as PyTorch starts a linear layer, and so PEFT an adapter
            block = (generator.random((stop - top, width), np.float32) * 2 - 1) * width**-0.5
        part = torch.from_numpy(block[start - top :, columns.start : columns.stop])
        into[start - rows.start : stop - rows.start].copy_(part)
