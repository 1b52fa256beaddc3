"""Long-lived host memory that a GPU can copy to and from while it computes."""

import itertools
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_ALIGNMENT = 64


class HostBuffers:
    """Zeros, shaped like these tensors. They are pinned for as long as this object lives."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in like]
        starts = [0, *itertools.accumulate(sizes)]
        # Mapped apart from the heap, which it would fragment. Huge pages make the first copy quick.
        pages = mmap.mmap(-1, starts[-1] + _ALIGNMENT, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        if any(each.is_cuda for each in like):
            self._pin(memory)
        self.tensors = [
            memory[start : start + each.nbytes].view(each.dtype).view(each.shape)
            for start, each in zip(starts, like, strict=False)
        ]

    def _pin(self, memory: Tensor) -> None:
        """`pin_memory=True` would round the size up to a power of two."""
        driver = torch.cuda.cudart()
        torch.cuda.check_error(driver.cudaHostRegister(memory.data_ptr(), len(memory), 0))
        weakref.finalize(self, lambda: driver.cudaHostUnregister(memory.data_ptr()))
