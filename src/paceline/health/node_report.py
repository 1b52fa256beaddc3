"""Read a node's health counters: CPU pressure, link errors and GPU clocks, where available."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from paceline.spec.cluster.hosts import host_name

_PRESSURE, _INFINIBAND = Path("/proc/pressure/cpu"), Path("/sys/class/infiniband")
_LINK_COUNTERS = ("symbol_error", "port_rcv_errors", "link_downed", "link_error_recovery")
# The bits of NVML's nvmlClocksEventReasons that hold a busy GPU back.
_THROTTLES = {
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature, by the hardware",
    0x80: "power brake",
}


def node_report(gpu_uuid: str | None) -> dict[str, Any]:
    report: dict[str, Any] = {"host": host_name()}
    if sys.platform == "linux":
        report["cores"] = sorted(os.sched_getaffinity(0))
    with suppress(OSError, IndexError, ValueError):  # some avg10=1.23 avg60=...
        report["cpu_pressure_pct"] = float(_PRESSURE.read_text().split()[1].partition("=")[2])
    with suppress(OSError):
        report["link_errors"] = _link_errors()
    return report | (_gpu_report(gpu_uuid) if gpu_uuid else {})


def _link_errors() -> dict[str, int]:
    """Count errors and drops since boot, for each interface that has had any."""
    counts = {
        name: each.errin + each.errout + each.dropin + each.dropout
        for name, each in psutil.net_io_counters(pernic=True).items()
    }
    for port in _INFINIBAND.glob("*/ports/*"):
        with suppress(OSError, ValueError):
            read = (int((port / "counters" / name).read_text()) for name in _LINK_COUNTERS)
            counts[f"{port.parents[1].name}:{port.name}"] = sum(read)
    return {name: count for name, count in counts.items() if count}


def _gpu_report(uuid: str) -> dict[str, Any]:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return {}
    report: dict[str, Any] = {}
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
        questions: dict[str, Callable[[], object]] = {
            "clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
            "most_clock_mhz": lambda: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM),
            "temperature_c": lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
            "throttled_by": lambda: _throttles(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)),
            "ecc_errors": lambda: nvml.nvmlDeviceGetTotalEccErrors(
                gpu, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
            ),
        }
        for name, ask in questions.items():
            with suppress(nvml.NVMLError):  # not every card has ECC
                report[name] = ask()
    return report


def _throttles(bits: int) -> list[str]:
    return [name for bit, name in _THROTTLES.items() if bits & bit]
