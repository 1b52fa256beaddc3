"""Activation offloading: keep each block's input in host memory until its backward pass."""

import weakref

import torch
from torch import Tensor

from paceline.runtime import cpu
from paceline.runtime.backend import SideStream, backend_of
from paceline.runtime.host_memory import HostBuffers
from paceline.spec.errors import RunError


class Offloaded:
    """A tensor that has been copied to the host, and that is on the device only while needed."""

    def __init__(
        self, x: Tensor, memory: Tensor, stream: SideStream, previous: "Offloaded | None"
    ) -> None:
        self._device, self._stream, self._previous = x.device, stream, previous
        self._on_host = memory[: x.nbytes].view(x.dtype).view(x.shape)
        self._on_device: Tensor | None = x
        if previous is not None:  # its copy has had a whole block's time
            stream.join()
            previous._on_device = None
        self._copy(self._on_host, x)

    def load(self) -> Tensor:
        """Return the tensor on the device, and start to prefetch the previous block's."""
        self._prefetch()
        self._stream.join()
        if self._previous is not None:
            self._previous._prefetch()
        assert self._on_device is not None
        return self._on_device

    def _prefetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty(
                self._on_host.shape, dtype=self._on_host.dtype, device=self._device
            )
            self._copy(self._on_device, self._on_host)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._stream.wait_for_current()
        with self._stream.in_use():
            target.copy_(source, non_blocking=True)


class ActivationOffload:
    """Offloads the block inputs of one decoder, into pinned buffers that are reused."""

    def __init__(self) -> None:
        self._stream: SideStream | None = None
        self._free: list[HostBuffers] = []
        self._latest: weakref.ref[Offloaded] | None = None

    def begin_pass(self) -> None:
        self._latest = None

    def store(self, x: Tensor) -> Offloaded:
        self._stream = self._stream or backend_of(x.device).side_stream()
        buffer, previous = self._buffer_for(x), self._latest() if self._latest else None
        offloaded = Offloaded(x, buffer.tensors[0], self._stream, previous)
        weakref.finalize(offloaded, self._free.append, buffer)
        self._latest = weakref.ref(offloaded)
        return offloaded

    def _buffer_for(self, x: Tensor) -> HostBuffers:
        backend = backend_of(x.device)
        if self._free and self._free[-1].tensors[0].nbytes >= x.nbytes:
            return self._free.pop()
        if self._free:  # no copy may still be using the one that gives way
            assert self._stream is not None
            self._stream.join()
            backend.synchronize()
            self._free.pop()
        if backend.has_values and x.nbytes > cpu.free_memory_bytes(1):
            raise RunError(
                f"The host has no room for another block's input of {x.nbytes / 2**30:.1f} GiB. "
                "Lower --seq-len, or shard the row over more --devices with cp."
            )
        return HostBuffers([x.flatten().view(torch.uint8)])
