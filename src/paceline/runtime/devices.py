"""Ask a device what it can do and what it has done."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.runtime import cpu
from paceline.spec.settings import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
"""What the activations are in, at each precision."""


def gpu_count() -> int:
    return torch.cuda.device_count()


def fastest_precision(device: torch.device) -> Precision:
    if device.type == "cpu":
        return "bf16" if cpu.is_fast_at_bf16() else "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def on_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """The array as a tensor there, without waiting for the device. A CPU shares its memory."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_cached(device: torch.device) -> None:
    """Have the allocator give back what is free, so that it can be cut up anew."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


class SideStream:
    """Lets copies to and from a GPU run beside its other work. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def follow_current(self) -> None:
        """Order what it does next after all that this thread has queued so far."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._stream.device)  # a new thread starts on device 0
        with torch.cuda.stream(self._stream):
            yield


def device_name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)


def memory_bytes_now(device: torch.device) -> tuple[int, int]:
    """In use, and reserved. On a CPU both are the resident set."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    resident = psutil.Process().memory_info().rss
    return resident, resident


def peak_memory_bytes(device: torch.device) -> int:
    """The most so far: what the allocator reserved on a GPU, and the resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's `ru_maxrss` starts from the peak of the program that started this one.
    _, found, rest = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")
    kib = int(rest.split()[0]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return kib * 1024
