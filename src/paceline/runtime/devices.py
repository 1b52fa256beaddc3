"""Ask a device what it can do and what it has done."""

import re
import resource
import sys

import torch

from paceline.runtime import cpu
from paceline.spec.settings import Precision

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}

# Dense bf16 TFLOP/s from the makers' datasheets, which often lead with twice this for sparse
# matrices. The first pattern that matches the driver's name for the device counts.
_PEAK_TFLOPS = {
    r"\bA100\b": 312,
    r"\bH100 NVL\b": 835,
    r"\bH100 PCIe\b": 756,
    r"\bH100\b": 989,
    r"\bH200 NVL\b": 835,
    r"\bH200\b": 989,
    r"\bB200\b": 2250,
    r"\bGB[23]00\b": 2500,
    r"\bL40S\b": 362,
    r"\bMI300X\b": 1300,
}


def gpu_count() -> int:
    return torch.cuda.device_count()


def fastest_precision(device: torch.device) -> Precision:
    if device.type == "cpu":
        return "bf16" if cpu.is_fast_at_bf16() else "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def gpu_peak_flops(name: str, precision: Precision) -> float | None:
    """The datasheet's rate for a whole GPU, or None where it is not known."""
    if precision != "bf16" or "MIG" in name:
        return None
    return next((rate * 1e12 for key, rate in _PEAK_TFLOPS.items() if re.search(key, name)), None)


def device_name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)


def peak_memory_bytes(device: torch.device) -> int:
    """The most so far: what the allocator reserved on a GPU, and the resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
