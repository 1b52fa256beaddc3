"""Where a rank's time went, and why it was idle."""

from dataclasses import dataclass

import numpy as np

from paceline.diagnose.arrays import Cover, latest
from paceline.diagnose.traces.events import Kind
from paceline.diagnose.traces.work import Work

SYNCHRONISING = r"Synchronize|^(?:cuda|hip)Memcpy(?:WithStream|DtoH)?$"

# What the host may be doing while the device has nothing to do. The first that fits counts.
_HOST_CAUSES = {
    "data": r"DataLoader|^paceline::data$",
    "gc": r"^paceline::gc$|^Python GC$|built-in function collect>",
    "compiling": r"(?i)dynamo_timed|compile_fx|backend_compile|^cu(?:da)?(?:Module|Library)Load",
    "allocating": r"^(?:cu|cuda|hip)(?:Malloc|Free|HostAlloc|HostMalloc|MemCreate|MemMap)",
    "copying": r"^(?:cuda|hip)Memcpy",
    "optimizer": r"^Optimizer\.|^paceline::optimizer$",
}
_BACK_TO_BACK_US = 10.0


@dataclass(frozen=True)
class Breakdown:
    """Unions of intervals over the whole trace, so streams that overlap count once."""

    rank: int
    device: str
    span_us: float
    idle_us: float
    compute_us: float
    non_compute_us: float
    """Communication and copies that no computing hides."""
    comm_us: float
    exposed_comm_us: float
    overlap_pct: float | None
    """Of `comm_us`, under computing."""
    idle_causes_us: dict[str, float]


def break_down(work: Work) -> Breakdown:
    trace = work.trace
    busy, compute, comm = map(trace.cover, (work.all, work.compute, work.comm))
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


def _idle_causes(work: Work, busy: Cover) -> dict[str, float]:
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
        unknown = ends - starts - trace.cover(is_known).within(starts, ends)
        causes[cause], left = float((left - unknown).sum()), unknown
    # A gap that opens as a wait for the device ends is that wait's doing: it emptied the queue.
    waits = np.flatnonzero(trace.named(SYNCHRONISING, Kind.CALL))
    last = np.append(waits, -1)[latest(trace.end[waits], ends)]
    is_drained = (last >= 0) & (trace.end[last] >= starts)
    causes["synchronising"] = float(left[is_drained].sum())
    causes["launching" if work.is_on_gpu else "python"] = float(left[~is_drained].sum())
    return causes
