"""CPU affinity: bind each worker to its own cores, on the NUMA node of its device."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from paceline.runtime import cpu
from paceline.runtime.backend import backend_of

_SYSTEM = Path("/sys")


def bind(device: torch.device, workers: int) -> None:
    """Bind this worker, unless it is the node's only one or its launcher has bound it already."""
    if sys.platform != "linux" or workers == 1:
        return
    allowed = cpu.allowed_cores()
    with suppress(OSError):  # a parent in another namespace cannot be asked
        if allowed != os.sched_getaffinity(os.getppid()):
            return
    if address := backend_of(device).pci_address:
        cores = _listed(_SYSTEM / "bus/pci/devices" / address / "local_cpulist") & allowed
    else:
        cores = share(_physical_cores(allowed), int(os.environ.get("LOCAL_RANK", 0)), workers)
    for thread in Path("/proc/self/task").iterdir() if cores else ():
        with suppress(OSError):  # it may have ended
            os.sched_setaffinity(int(thread.name), cores)


def share(cores: Sequence[set[int]], worker: int, workers: int) -> set[int]:
    """A worker's share of adjacent cores, which is empty if there are fewer cores than workers."""
    each = len(cores) // workers
    return set().union(*cores[worker * each : (worker + 1) * each])


def _physical_cores(allowed: frozenset[int]) -> list[set[int]]:
    """The hardware threads of each core, in order of NUMA node."""
    nodes = [_listed(path) for path in sorted(_SYSTEM.glob("devices/system/node/node*/cpulist"))]
    cores: dict[tuple[int, int], set[int]] = {}
    for number in allowed:
        twins = _listed(_SYSTEM / f"devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        node = next((place for place, each in enumerate(nodes) if number in each), 0)
        cores.setdefault((node, min(twins, default=number)), set()).add(number)
    return [cores[key] for key in sorted(cores)]


def _listed(path: Path) -> set[int]:
    """The numbers in a file that holds a list such as `0-15,32-47`."""
    try:
        spans = [each.split("-") for each in path.read_text().strip().split(",") if each]
        return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return set()
