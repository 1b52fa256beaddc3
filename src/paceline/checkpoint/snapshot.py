"""Copy tensors into host memory that is kept from one save to the next."""

import itertools
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from paceline.checkpoint.chunks import raw_bytes
from paceline.runtime import cpu

_ALIGNMENT = 64
_SHARE_OF_FREE_MEMORY = 0.7


class Snapshot:
    """Buffers for tensors like these."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors]
        starts = [0, *itertools.accumulate(sizes)]
        # Mapped apart from the heap, which it would fragment. Huge pages make the first copy quick.
        pages = mmap.mmap(-1, starts[-1] + _ALIGNMENT, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        if any(each.is_cuda for each in tensors):
            self._pin(memory)
        self._copies = [
            memory[start : start + each.nbytes].view(each.dtype).view(each.shape)
            for start, each in zip(starts, tensors, strict=False)
        ]

    @staticmethod
    def has_room(tensors: Sequence[Tensor], node_size: int) -> bool:
        needed = node_size * sum(each.nbytes for each in tensors)
        return needed < _SHARE_OF_FREE_MEMORY * cpu.free_memory_bytes(node_size)

    def take(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for copy, values in zip(self._copies, tensors, strict=True):
            if values.is_cpu and values.is_contiguous():  # torch would start a second thread pool
                np.copyto(np.asarray(raw_bytes(copy)), np.asarray(raw_bytes(values)))
            else:
                copy.copy_(values, non_blocking=True)
        if any(each.is_cuda for each in tensors):
            torch.cuda.current_stream().synchronize()
        return self._copies

    def _pin(self, memory: Tensor) -> None:
        """`pin_memory=True` would round the size up to a power of two."""
        driver = torch.cuda.cudart()
        torch.cuda.check_error(driver.cudaHostRegister(memory.data_ptr(), len(memory), 0))
        weakref.finalize(self, lambda: driver.cudaHostUnregister(memory.data_ptr()))
