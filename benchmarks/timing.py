"""Time a call on a GPU or a CPU, and find the most memory that it takes."""

import statistics
import time
from collections.abc import Callable

import torch

_HEAD_START_BYTES = 1 << 31


def median_seconds(call: Callable[[], object], device: torch.device, rounds: int) -> float:
    """On a GPU the host gets a head start, as it has in training, and the cache is emptied."""
    call()
    if device.type == "cpu":
        return statistics.median(wall_seconds(call, device) for _ in range(rounds))
    filler, marks = torch.empty(_HEAD_START_BYTES, dtype=torch.uint8, device=device), []
    for _ in range(rounds):
        marks.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        filler.zero_().zero_()
        marks[-1][0].record()
        call()
        marks[-1][1].record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in marks)) / 1e3


def wall_seconds(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def extra_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The peak of what is allocated during the call."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    return int(torch.tensor([0, *allocations(call)]).cumsum(0).max())


def allocations(call: Callable[[], object]) -> list[int]:
    """The bytes that the call takes and gives back, in order."""
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        call()
    assert profiler.kineto_results is not None
    events = [each for each in profiler.kineto_results.events() if each.name() == "[memory]"]
    return [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
