"""The events of a trace that did the work: a GPU's if there are any, and else the CPU's."""

import re
from functools import cached_property

import numpy as np

from paceline.diagnose.arrays import Bools, Floats, Ints, latest
from paceline.diagnose.traces.details import COMMUNICATION
from paceline.diagnose.traces.events import Kind, Trace

# Ranges that only wrap other operators are left out, since they also hold the waiting.
_OPERATOR = re.compile(
    r"^(?!autograd::|torch::autograd|_c10d_functional|FSDP::|paceline::|Optimizer|\[)\w+::|^triton_|^cpp_fused"
)
_STEP = r"^ProfilerStep#"
_LEAST_STEP_SHARE = 0.25


class Work:
    """`compute`, `comm` and `copies` are indices of the trace's events, in order of start."""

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
        operators = np.flatnonzero(
            trace.named(_OPERATOR, Kind.HOST) & ~np.isin(trace.lane, helpers)
        )
        reach = np.maximum.accumulate(np.append(-np.inf, trace.end[operators]))[:-1]
        self.compute = operators[trace.start[operators] >= reach]
        self._trim_messages()

    def _trim_messages(self) -> None:
        """gloo's last until somebody asks after them. Keep a send's start and a receive's wait."""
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
        """The host's call that started each, or -1 if it came before the trace."""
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

    def around(self, moments: Floats, which: Bools) -> Ints:
        """For each moment, the latest of these events to have begun if it is still going, or -1."""
        events = np.flatnonzero(which)
        found = np.append(events, -1)[latest(self.trace.start[events], moments)]
        return np.where(self.trace.end[found] >= moments, found, -1)

    def lengths(self, events: Ints) -> Floats:
        return self.trace.end[events] - self.trace.start[events]

    def time_by_name(self, events: Ints) -> dict[str, tuple[float, int]]:
        """The microseconds and the count of each."""
        names = self.trace.name[events]
        counts, times = np.bincount(names), np.bincount(names, self.lengths(events))
        used = np.flatnonzero(counts)
        return {self.trace.names[each]: (float(times[each]), int(counts[each])) for each in used}

    @cached_property
    def steps(self) -> Ints:
        """The profiler's marks, but for the stump of a step in which it was stopped."""
        marks = np.flatnonzero(self.trace.named(_STEP, Kind.HOST))
        lengths = self.lengths(marks)
        is_stump = len(marks) > 1 and lengths[-1] < _LEAST_STEP_SHARE * np.median(lengths[:-1])
        return marks[:-1] if is_stump else marks

    @property
    def window(self) -> tuple[float, float]:
        """The host's time in those steps, or without them that of all the work."""
        events = self.steps if len(self.steps) else self.all
        first = self.trace.start[events].min()
        if self.is_on_gpu and not len(self.steps):
            launched = self.launch_times(events)
            first = launched[np.isfinite(launched)].min(initial=first)
        return float(first), float(self.trace.end[events].max())
