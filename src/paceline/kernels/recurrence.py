"""Gated DeltaNet's convolution and recurrence, for one batch of packed documents."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.conv import causal_conv
from paceline.kernels.embedding import gather_rows
from paceline.kernels.gated_delta import gated_delta_rule
from paceline.runtime import compat
from paceline.runtime.backend import on_device


class PackedRecurrence:
    """As `PackedAttention` is for attention. A shared prefix is run for each document."""

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        prefixes: Mapping[int, int] | None = None,
    ) -> None:
        self._lengths, self._rows = list(lengths), None
        if prefixes:
            own = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
            rows = [
                np.append(own[prefixes[n]], x) if n in prefixes else x for n, x in enumerate(own)
            ]
            self._lengths = [*map(len, rows)]
            ends = zip(np.cumsum(self._lengths), lengths, strict=True)
            places = [np.arange(end - length, end) for end, length in ends]
            self._rows = [on_device(np.concatenate(each), device) for each in (rows, places)]

    @compat.disable_compile  # or it would be compiled for each batch's lengths
    def __call__(
        self, qkv: Tensor, conv_weight: Tensor, decay: Tensor, beta: Tensor, sizes: list[int]
    ) -> Tensor:
        """The arguments are those of `causal_conv` and `gated_delta_rule`."""
        if self._rows:
            qkv, decay, beta = (gather_rows(x, self._rows[0]) for x in (qkv, decay, beta))
        qkv = causal_conv(qkv, conv_weight, self._lengths)
        output = gated_delta_rule(qkv, decay, beta, sizes, self._lengths)
        return gather_rows(output, self._rows[1]) if self._rows else output
