"""Long-lived host memory that a GPU can copy to and from while it computes."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from paceline.runtime.backend import backend_of, device_of

_ALIGNMENT = 64


class HostBuffers:
    """Zeroed host tensors shaped like `like`. They are pinned for as long as this object lives."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in like]
        starts = [0, *itertools.accumulate(sizes)]
        memory = backend_of(device_of(like)).host_zeros(starts[-1] + _ALIGNMENT, self)
        self.tensors = [
            memory[start : start + each.nbytes].view(each.dtype).view(each.shape)
            for start, each in zip(starts, like, strict=False)
        ]
