"""This node's workers, from one start until they have all ended."""

import os
import signal
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.launch.fork_server import ForkServer
from paceline.launch.supervisor import Fault, describe_exit, is_waiting, root_cause
from paceline.launch.worker import Mailbox, WorkerArgs
from paceline.runtime import cpu, signals
from paceline.runtime.heartbeat import WorkerStatus

_KILL_WAIT_S = 30.0
_FROZEN_AFTER_S = 2.0  # without a heartbeat, once a worker is overdue


@dataclass(frozen=True)
class Finished:
    pass


@dataclass(frozen=True)
class Paused:
    """The workers saved and exited, because one of them or of their peers was asked to."""

    cause: signal.Signals | None
    """The signal, if one of this node's workers got it."""
    message: str
    needed_flops_per_s: float | None = None
    """If this node is being excluded, the FLOP/s that it must reach to return."""


Outcome = Finished | Paused | Fault


@dataclass
class _Worker:
    rank: int
    pid: int
    mailbox: Mailbox
    status: WorkerStatus
    exit_code: int | None = None


class LocalWorkers:
    def __init__(
        self,
        fork_server: ForkServer,
        work: bytes,
        environments: Mapping[int, dict[str, str]],
        silence_s: float,
        host: str,
    ) -> None:
        """Start a worker for each rank. One that has no heartbeat for `silence_s` is frozen."""
        self._fork_server, self._silence_s, self._host = fork_server, silence_s, host
        self.hangs: list[Fault] = []
        """The hangs that the last poll found, if it found no other fault."""
        self._folder = tempfile.TemporaryDirectory(prefix="paceline-")
        self._memory_kills, self._workers = cpu.memory_kills(), list[_Worker]()
        for rank, environment in environments.items():
            mailbox = Mailbox(Path(self._folder.name, str(rank)))
            pid = fork_server.fork(WorkerArgs(work, environment, mailbox))
            status = WorkerStatus(time.monotonic(), float("inf"), 0, [])
            self._workers.append(_Worker(rank, pid or 0, mailbox, status, None if pid else 1))

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    @property
    def step(self) -> int:
        return max(worker.status.step for worker in self._workers)

    @property
    def was_oom_killed(self) -> bool:
        was_killed = any(worker.exit_code == -signal.SIGKILL for worker in self._workers)
        return was_killed and cpu.memory_kills() > self._memory_kills

    def poll(self) -> Outcome | None:
        """How the workers have ended, or None while they are at work."""
        self._update()
        failed = [(each, each.mailbox.exit_report()) for each in self._workers if each.exit_code]
        for each, _ in failed:
            if each.exit_code and -each.exit_code in signals.STOP:  # it had not yet begun to train
                return Paused(signal.Signals(-each.exit_code), "")
        left = [report for _, report in failed if report.get("kind") == "stopped"]
        if unsaved := [report for report in left if not report["cause"]]:
            return Paused(signal.Signals(unsaved[0]["signal"]), "")
        faults = [self._fault(each, report) for each, report in failed if report not in left]
        hangs = self._hangs()
        self.hangs = [] if faults else hangs
        if faults or hangs:
            return root_cause(faults + hangs)
        if self._running():
            return None
        if not left:
            return Finished()
        causes = (signal.Signals(report["signal"]) for report in left if report["signal"])
        return Paused(next(causes, None), left[0]["cause"], left[0].get("flops_per_s"))

    def send(self, number: signal.Signals) -> None:
        for worker in self._running():
            with suppress(ProcessLookupError):
                os.kill(worker.pid, number)

    def kill(self) -> None:
        """Kill them and wait, since the next workers need their devices' memory."""
        self.send(signal.SIGKILL)
        deadline = time.monotonic() + _KILL_WAIT_S
        while self._running() and time.monotonic() < deadline:
            time.sleep(0.01)
            self._update()
        self._folder.cleanup()

    def _running(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.exit_code is None]

    def _update(self) -> None:
        running = self._running()
        ended = self._fork_server.statuses([worker.pid for worker in running])
        for worker in running:
            worker.exit_code = ended.get(worker.pid)
            worker.status = worker.mailbox.status() or worker.status

    def _fault(self, worker: _Worker, report: dict[str, Any]) -> Fault:
        where = (worker.rank, worker.status.step, self._host)
        if report:
            kind, cause = report["kind"], report["cause"]
            is_secondary = report.get("is_secondary", False)
            return Fault(kind, cause, *where, time=report["time"], is_secondary=is_secondary)
        # NCCL's watchdog aborts a healthy rank whose peer has gone.
        is_secondary = worker.exit_code == -signal.SIGABRT
        cause = describe_exit(worker.exit_code or 0)
        return Fault("killed", cause, *where, worker.status.stack, is_secondary=is_secondary)

    def _hangs(self) -> list[Fault]:
        """If any worker is overdue, a fault for each frozen one, or else for all that still run."""
        now, running = time.monotonic(), self._running()
        if all(now < min(w.status.deadline, w.status.time + self._silence_s) for w in running):
            return []
        faults = []
        for worker in running:
            status = worker.status
            is_frozen = now - status.time > min(_FROZEN_AFTER_S, self._silence_s / 2)
            is_secondary = not is_frozen and is_waiting(status.stack)
            cause, since = ("froze", 0) if is_frozen else ("hung", status.deadline)
            where = (worker.rank, status.step, self._host, status.stack)
            faults.append(Fault("hung", cause, *where, since, is_secondary, status.collectives))
        return [each for each in faults if each.cause == "froze"] or faults
