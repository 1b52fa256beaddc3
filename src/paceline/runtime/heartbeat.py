"""A worker's heartbeat, by which its launcher detects hangs.

A thread reports a few times a second, so reports stop if the process is frozen. Each report has
a deadline for the main thread's next progress, which shows a stuck main thread. It also has that
thread's stack, so even a worker that is killed outright leaves one.
"""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from paceline.runtime import compat
from paceline.spec.settings.sections import LEAST_HANG_TIMEOUT_S

PATIENCE_S = 3600.0
"""The timeout for work that has no steps: starting, waiting for a save, and exporting."""

_INTERVAL_S = 0.25
_MOST_FRAMES = 24


@dataclass(frozen=True)
class WorkerStatus:
    time: float
    """When it was sent, on this machine's monotonic clock, as is `deadline`."""
    deadline: float
    step: int
    """The step in progress, or 0 while starting."""
    stack: list[str]
    """The innermost frame is last."""
    collectives: dict[str, int] = field(default_factory=dict)
    """The number of collectives that it has started in each of its groups."""


class Heartbeat:
    def __init__(self, report: Callable[[WorkerStatus], None] | None = None) -> None:
        """The thread that makes this is the one that is watched."""
        self._report, self._thread = report, threading.get_ident()
        self._step, self._deadline = 0, time.monotonic() + PATIENCE_S
        self._ended, self._lock = threading.Event(), threading.Lock()

    def expect(self, step: int, within_s: float) -> None:
        """Set the deadline for the next call to `within_s` seconds from now."""
        self._step, self._deadline = step, time.monotonic() + within_s
        self._beat()

    def __enter__(self) -> Self:
        if self._report:
            threading.Thread(target=self._run, name="heartbeat", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def _run(self) -> None:
        self._beat()
        while not self._ended.wait(_INTERVAL_S):
            self._beat()

    def _beat(self) -> None:
        if self._report:
            with self._lock:
                where = self._step, self._stack(), compat.collectives_begun()
                self._report(WorkerStatus(time.monotonic(), self._deadline, *where))

    def _stack(self) -> list[str]:
        frame, lines = sys._current_frames().get(self._thread), list[str]()
        while frame and len(lines) < _MOST_FRAMES:
            if (code := frame.f_code).co_filename != __file__:
                lines.append(f"{code.co_filename}:{frame.f_lineno} in {code.co_name}")
            frame = frame.f_back
        return lines[::-1]


class Watchdog:
    """Sets a heartbeat's deadlines by how long the run's steps have taken."""

    def __init__(self, heartbeat: Heartbeat, timeout_s: float | None = None) -> None:
        self._heartbeat, self._timeout_s = heartbeat, timeout_s
        self.step, self.longest_step_s = 0, 0.0

    def tick(self) -> None:
        """Report progress, and set the next deadline to the hang timeout."""
        self._heartbeat.expect(self.step, self._allowed_s())

    def allow_long_wait(self) -> None:
        """Extend the deadline, for work that may take far longer than a step."""
        self._heartbeat.expect(self.step, max(PATIENCE_S, self._allowed_s()))

    def _allowed_s(self) -> float:
        usual_s = self.longest_step_s and max(10 * self.longest_step_s, LEAST_HANG_TIMEOUT_S)
        return self._timeout_s or usual_s or PATIENCE_S
