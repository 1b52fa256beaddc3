"""Classify a rank's events as compute, communication or copies, and break its time down."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paceline.diagnose.arrays import Bools, Floats, Intervals, Ints, latest
from paceline.diagnose.traces.events import COMMUNICATION, Kind, Trace

# Ranges that only wrap other operators are excluded, since they include waiting.
_OPERATOR = re.compile(
    r"^(?!autograd::|torch::autograd|_c10d_functional|FSDP::|paceline::|Optimizer|\[)\w+::|^triton_|^cpp_fused"
)
_STEP = r"^ProfilerStep#"
_MIN_STEP_SHARE = 0.25
SYNCHRONISING = r"Synchronize|^(?:cuda|hip)Memcpy(?:WithStream|DtoH)?$"

# What the host may be doing while the device is idle. The first pattern that matches wins.
_HOST_CAUSES = {
    "data": r"DataLoader|^paceline::data$",
    "gc": r"^paceline::gc$|^Python GC$|built-in function collect>",
    "compiling": r"(?i)dynamo_timed|compile_fx|backend_compile|^cu(?:da)?(?:Module|Library)Load",
    "allocating": r"^(?:cu|cuda|hip)(?:Malloc|Free|HostAlloc|HostMalloc|MemCreate|MemMap)",
    "copying": r"^(?:cuda|hip)Memcpy",
    "optimizer": r"^Optimizer\.|^paceline::optimizer$",
}
_BACK_TO_BACK_US = 10.0


class RankEvents:
    """The events that did a rank's work: the GPU's if there are any, and otherwise the CPU's.

    `compute`, `comm` and `copies` are indices into the trace's events, in order of start.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        is_kernel, is_copy = trace.kind == Kind.KERNEL, trace.kind == Kind.COPY
        self.is_on_gpu = bool((is_kernel | is_copy).any())
        self.copies = np.flatnonzero(is_copy)
        if self.is_on_gpu:
            is_comm = trace.named(COMMUNICATION, Kind.KERNEL)
            self.compute, self.comm = np.flatnonzero(is_kernel & ~is_comm), np.flatnonzero(is_comm)
            return
        self.comm = np.flatnonzero(trace.named(r"^gloo:", Kind.HOST))
        helpers = trace.lane[trace.named(r"^gloo:(?!send|recv)", Kind.HOST)]
        is_helper = np.isin(trace.lane, helpers)
        operators = np.flatnonzero(trace.named(_OPERATOR, Kind.HOST) & ~is_helper)
        reach = np.maximum.accumulate(np.append(-np.inf, trace.end[operators]))[:-1]
        self.compute = operators[trace.start[operators] >= reach]
        self._trim_messages()

    def _trim_messages(self) -> None:
        """Trim gloo's messages, which last until waited on, to a send's start or receive's wait."""
        trace = self.trace
        sends, receives = (trace.named(f"^gloo:{each}", Kind.HOST) for each in ("send", "recv"))
        trace.end[sends] = trace.start[sends]
        done = np.sort(np.concatenate([[-np.inf], trace.end[self.compute], trace.end[receives]]))
        free = done[done.searchsorted(trace.end[receives]) - 1]
        trace.start[receives] = np.maximum(trace.start[receives], free)

    @cached_property
    def all(self) -> Ints:
        return np.sort(np.concatenate([self.compute, self.comm, self.copies]))

    def launchers(self, events: Ints) -> Ints:
        """Return the host call that launched each event, or -1 if it came before the trace."""
        trace = self.trace
        if not self.is_on_gpu:
            calls = self.compute[trace.named(r"^c10d::")[self.compute]]
            return np.append(calls, -1)[latest(trace.start[calls], trace.start[events])]
        calls = np.flatnonzero((trace.kind == Kind.CALL) & (trace.correlation >= 0))
        found = np.append(calls, -1)[latest(trace.correlation[calls], trace.correlation[events])]
        return np.where(trace.correlation[found] == trace.correlation[events], found, -1)

    def launch_times(self, events: Ints) -> Floats:
        calls = self.launchers(events)
        return np.where(calls >= 0, self.trace.start[calls], -np.inf)

    def enclosing(self, moments: Floats, which: Bools) -> Ints:
        """For each moment, return the latest event in `which` if it is still running, or -1."""
        events = np.flatnonzero(which)
        found = np.append(events, -1)[latest(self.trace.start[events], moments)]
        return np.where(self.trace.end[found] >= moments, found, -1)

    def lengths(self, events: Ints) -> Floats:
        return self.trace.end[events] - self.trace.start[events]

    def time_by_name(self, events: Ints) -> dict[str, tuple[float, int]]:
        """Return the total microseconds and the count of these events, by name."""
        names = self.trace.name[events]
        counts, times = np.bincount(names), np.bincount(names, self.lengths(events))
        used = np.flatnonzero(counts)
        return {self.trace.names[each]: (float(times[each]), int(counts[each])) for each in used}

    @cached_property
    def steps(self) -> Ints:
        """The `ProfilerStep` ranges, without a last one that was cut short."""
        marks = np.flatnonzero(self.trace.named(_STEP, Kind.HOST))
        lengths = self.lengths(marks)
        is_stump = len(marks) > 1 and lengths[-1] < _MIN_STEP_SHARE * np.median(lengths[:-1])
        return marks[:-1] if is_stump else marks

    @property
    def window(self) -> tuple[float, float]:
        """The start and end of the profiled steps on the host, or else of all the work."""
        events = self.steps if len(self.steps) else self.all
        first = self.trace.start[events].min()
        if self.is_on_gpu and not len(self.steps):
            launched = self.launch_times(events)
            first = launched[np.isfinite(launched)].min(initial=first)
        return float(first), float(self.trace.end[events].max())


@dataclass(frozen=True)
class Breakdown:
    """One rank's time. Each is a union of intervals, so overlapping streams count once."""

    rank: int
    device: str
    span_us: float
    idle_us: float
    compute_us: float
    non_compute_us: float  # communication and copies that do not overlap compute
    comm_us: float
    exposed_comm_us: float
    overlap_pct: float | None  # the percentage of `comm_us` that overlaps compute
    idle_causes_us: dict[str, float]


def break_down(work: RankEvents) -> Breakdown:
    trace = work.trace
    busy, compute, comm = map(trace.intervals, (work.all, work.compute, work.comm))
    span = float(busy.ends[-1] - busy.starts[0])
    hidden = compute.within(comm.starts, comm.ends).sum()
    return Breakdown(
        rank=trace.rank,
        device="gpu" if work.is_on_gpu else "cpu",
        span_us=round(span, 2),
        idle_us=round(span - busy.length, 2),
        compute_us=round(compute.length, 2),
        non_compute_us=round(busy.length - compute.length, 2),
        comm_us=round(comm.length, 2),
        exposed_comm_us=round(comm.length - float(hidden), 2),
        overlap_pct=round(100 * float(hidden) / comm.length, 2) if comm.length else None,
        idle_causes_us={k: round(v, 2) for k, v in _idle_causes(work, busy).items() if v >= 0.005},
    )


def _idle_causes(work: RankEvents, busy: Intervals) -> dict[str, float]:
    """Attribute the gaps in which the device was idle to causes, in microseconds."""
    trace, starts, ends = work.trace, busy.ends[:-1], busy.starts[1:]
    causes: dict[str, float] = {}
    if work.is_on_gpu:
        calls = work.launchers(work.all[trace.start[work.all].searchsorted(ends)])
        is_late = (calls >= 0) & (trace.end[calls] > starts)
        queued = (ends - starts)[~is_late]
        causes["between kernels"] = float(queued[queued <= _BACK_TO_BACK_US].sum())
        causes["queued"] = float(queued[queued > _BACK_TO_BACK_US].sum())
        starts, ends = starts[is_late], ends[is_late]
    left, is_known = ends - starts, np.zeros(len(trace.start), bool)
    for cause, pattern in _HOST_CAUSES.items():
        is_known |= trace.named(pattern) & (trace.kind <= Kind.CALL)
        unknown = ends - starts - trace.intervals(is_known).within(starts, ends)
        causes[cause], left = float((left - unknown).sum()), unknown
    # A gap that opens as a host sync ends is due to that sync, which drained the queue.
    waits = np.flatnonzero(trace.named(SYNCHRONISING, Kind.CALL))
    last = np.append(waits, -1)[latest(trace.end[waits], ends)]
    is_drained = (last >= 0) & (trace.end[last] >= starts)
    causes["synchronising"] = float(left[is_drained].sum())
    causes["launching" if work.is_on_gpu else "python"] = float(left[~is_drained].sum())
    return causes
