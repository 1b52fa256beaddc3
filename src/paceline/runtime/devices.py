"""Ask a device what it can do and what it has done."""

import resource
import sys

import torch

from paceline.runtime import cpu
from paceline.spec.settings import Precision

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}


def gpu_count() -> int:
    return torch.cuda.device_count()


def fastest_precision(device: torch.device) -> Precision:
    if device.type == "cpu":
        return "bf16" if cpu.is_fast_at_bf16() else "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def device_name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)


def peak_memory_bytes(device: torch.device) -> int:
    """The most so far: what the allocator reserved on a GPU, and the resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
