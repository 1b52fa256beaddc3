"""Time the phases of a step with device events.

The stopwatch is global, since a backward pass and FSDP's hooks cannot be passed one.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar, get_args

import torch
from torch.profiler import record_function

from paceline.runtime.backend import HOST, backend_of

P = ParamSpec("P")
R = TypeVar("R")

Name = Literal["data", "forward", "backward", "wait", "optimizer", "gc"]


class _Stopwatch:
    def __init__(self) -> None:
        self._open: list[Name] = []
        """The innermost is last. While this is empty, nothing is timed."""
        self._marks: list[tuple[Name | None, Any]] = []
        self.paused_s = 0.0
        self._backend = backend_of(HOST)
        self._labels: list[record_function] | None = None

    @contextmanager
    def labelling(self) -> Iterator[None]:
        """Name the phases in the profiler's trace too."""
        self._labels = []
        try:
            yield
        finally:
            self._labels = None

    def start(self, device: torch.device) -> None:
        """Start timing a step. Time outside any phase counts as `data`."""
        self._backend = backend_of(device)
        self._open, self._marks, self.paused_s = ["data"], [], 0.0
        self._mark()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave this work out of every phase, and add its time to `paused_s`."""
        phases, self._open, start = self._open, [], time.perf_counter()
        self._marks.append((None, self._backend.record_event()))
        yield
        self._open, self.paused_s = phases, self.paused_s + time.perf_counter() - start
        self._mark()

    def stop(self) -> None:
        self._mark()
        self._open = []

    def read(self) -> dict[Name, float]:
        """Each phase's seconds. It does not sync, so the device must have passed `stop`."""
        seconds = dict.fromkeys(get_args(Name), 0.0)
        for (name, start), (_, end) in zip(self._marks, self._marks[1:], strict=False):
            if name is not None:
                seconds[name] += self._backend.seconds_between(start, end)
        return seconds

    def enter(self, name: Name) -> None:
        if self._labels is not None:
            self._labels.append(record_function(f"paceline::{name}").__enter__())
        if self._open:
            self._open.append(name)
            if name != self._open[-2]:
                self._mark()

    def leave(self) -> None:
        if self._labels:
            self._labels.pop().__exit__(None, None, None)
        if len(self._open) > 1 and self._open.pop() != self._open[-1]:
            self._mark()

    def _mark(self) -> None:
        self._marks.append((self._open[-1], self._backend.record_event()))


STOPWATCH = _Stopwatch()


class phase:
    """A context or decorator whose time counts for this phase, and not the enclosing one."""

    def __init__(self, name: Name) -> None:
        self._name = name

    def __enter__(self) -> None:
        STOPWATCH.enter(self._name)

    def __exit__(self, *_: object) -> None:
        STOPWATCH.leave()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def timed(*arguments: P.args, **named: P.kwargs) -> R:
            with self:
                return function(*arguments, **named)

        return timed
