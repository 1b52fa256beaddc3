"""Group traces into jobs, and measure each job."""

from collections.abc import Iterator, Sequence

import numpy as np

from paceline.diagnose.arrays import sum_by_key
from paceline.diagnose.findings import Span
from paceline.diagnose.traces.collectives import match, traffic, waiting_caused
from paceline.diagnose.traces.events import Kind, Trace
from paceline.diagnose.traces.replay import Replay
from paceline.diagnose.traces.work import RankEvents, break_down

_SAME_MOMENT_US = 10e6  # clocks of one job's hosts are closer than this


def group_by_job(works: Sequence[RankEvents]) -> list[list[RankEvents]]:
    """Group traces into jobs: one per rank, from one folder or one time. Order is preserved."""
    jobs: list[dict[int, RankEvents]] = []
    _number_ranks([work.trace for work in works if not (work.trace.world_size or work.trace.rank)])
    for work in sorted(works, key=lambda each: each.trace.origin_us):
        trace = work.trace
        free = (each for each in jobs if trace.rank not in each)
        fitting = (each for each in free if _belong(next(iter(each.values())).trace, trace))
        if (job := next(fitting, None)) is None:
            jobs.append(job := {})
        job[trace.rank] = work
    indices = {id(work): index for index, work in enumerate(works)}
    jobs.sort(key=lambda job: min(indices[id(each)] for each in job.values()))
    return [[job[rank] for rank in sorted(job)] for job in jobs]


def _number_ranks(traces: Sequence[Trace]) -> None:
    """Give simultaneous traces that record no rank the numbers that their file names end in."""
    starts, numbers = [each.origin_us for each in traces], {each.number for each in traces}
    are_numbered = len(traces) > 1 and len(numbers - {None}) == len(traces)
    if are_numbered and max(starts) - min(starts) < min(each.end.max() for each in traces):
        for each in traces:
            each.rank = each.number or 0


def _belong(one: Trace, other: Trace) -> bool:
    is_near = abs(one.origin_us - other.origin_us) < _SAME_MOMENT_US
    return one.world_size == other.world_size and (is_near or one.path.parent == other.path.parent)


class TracedJob:
    """One job's traces, with the measurements that the findings and charts are made from."""

    def __init__(self, works: Sequence[RankEvents]) -> None:
        self.works, self.ranks = works, [work.trace.rank for work in works]
        self.is_on_gpu = any(work.is_on_gpu for work in works)
        self.breakdowns = [break_down(work) for work in works]
        self.collectives, self.offsets_us = match(works)
        self.traffic = traffic(self.collectives)
        self.waiting_caused_us = waiting_caused(self.collectives)
        self.replay = Replay(self.collectives)
        self.span_us = max(float(np.mean([each.span_us for each in self.breakdowns])), 1e-3)
        self.has_steps = all(len(work.steps) for work in works)
        self.steps_in_span = self.span_us / (self.replay.measured_us or self.span_us)
        timed = [item for work in works for item in work.time_by_name(work.all).items()]
        self.times_us = sum_by_key((name, time / len(works)) for name, (time, _) in timed)
        """Each operation's total time in microseconds, averaged over the ranks."""
        self.counts = sum_by_key((name, count / len(works)) for name, (_, count) in timed)

    def mean(self, figure: str) -> float:
        return float(np.mean([getattr(each, figure) for each in self.breakdowns]))

    def timeline(self) -> Iterator[tuple[str, Span]]:
        for work in self.works:
            trace = work.trace
            is_stream = set(trace.lane[work.all].tolist()) if work.is_on_gpu else set()
            rows = [
                f"{'Stream' if n in is_stream else 'Thread'} {tid}"
                for n, (_, tid) in enumerate(trace.lanes)
            ]
            columns = (trace.lane, trace.start, trace.end, trace.kind, trace.name)
            for lane, start, end, kind, name in zip(*(each.data for each in columns), strict=True):
                if kind != Kind.OTHER:
                    category, label = Kind(kind).name.lower(), trace.names[name]
                    span = Span(rows[lane], start / 1e3, end / 1e3, category, label)
                    yield f"Rank {trace.rank}", span
        yield from (("Critical path", each) for each in self.replay.critical_spans())
