"""Copy tensors into host memory that is kept from one save to the next."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from paceline.checkpoint.chunks import raw_bytes
from paceline.runtime import cpu
from paceline.runtime.backend import HOST, backend_of, device_of
from paceline.runtime.host_memory import HostBuffers

_SHARE_OF_FREE_MEMORY = 0.7


class Snapshot:
    """Host buffers for a copy of some tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._buffers = HostBuffers(tensors)

    @staticmethod
    def has_room(tensors: Sequence[Tensor], node_size: int) -> bool:
        needed = node_size * sum(each.nbytes for each in tensors)
        return needed < _SHARE_OF_FREE_MEMORY * cpu.free_memory_bytes(node_size)

    def take(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for copy, values in zip(self._buffers.tensors, tensors, strict=True):
            # On the host, torch would start a second thread pool.
            if values.device == HOST and values.is_contiguous():
                np.copyto(np.asarray(raw_bytes(copy)), np.asarray(raw_bytes(values)))
            else:
                copy.copy_(values, non_blocking=True)
        backend_of(device_of(tensors)).synchronize()
        return self._buffers.tensors
