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

from paceline.launch.faults import Fault, describe_exit, first_cause, is_waiting
from paceline.launch.mailbox import Mailbox
from paceline.launch.nursery import Nursery
from paceline.launch.worker import Assignment
from paceline.runtime import cpu, signals
from paceline.runtime.heartbeat import Pulse

_KILL_WAIT_S = 30.0
_FROZEN_AFTER_S = 2.0  # without a pulse, in a crew that is overdue


@dataclass(frozen=True)
class Finished:
    pass


@dataclass(frozen=True)
class Left:
    """The workers saved and left, as one of them, or of their peers, was asked to."""

    cause: signal.Signals | None
    """The signal, if it came to one of this node's."""
    message: str
    needed_flops_per_s: float | None = None
    """If the job goes on without this node."""


Outcome = Finished | Left | Fault


@dataclass
class _Worker:
    rank: int
    pid: int
    mailbox: Mailbox
    pulse: Pulse
    status: int | None = None


class Crew:
    def __init__(
        self,
        nursery: Nursery,
        work: bytes,
        environments: Mapping[int, dict[str, str]],
        silence_s: float,
        host: str,
    ) -> None:
        """Start a worker for each rank. One that has no pulse for `silence_s` is frozen."""
        self._nursery, self._silence_s, self._host = nursery, silence_s, host
        self.hangs: list[Fault] = []
        """Those of the last poll, if it found no other fault."""
        self._folder = tempfile.TemporaryDirectory(prefix="paceline-")
        self._memory_kills, self._workers = cpu.memory_kills(), list[_Worker]()
        for rank, environment in environments.items():
            mailbox = Mailbox(Path(self._folder.name, str(rank)))
            pid = nursery.fork(Assignment(work, environment, mailbox))
            pulse = Pulse(time.monotonic(), float("inf"), 0, [])
            self._workers.append(_Worker(rank, pid or 0, mailbox, pulse, None if pid else 1))

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    @property
    def step(self) -> int:
        return max(worker.pulse.step for worker in self._workers)

    @property
    def met_memory_killer(self) -> bool:
        was_killed = any(worker.status == -signal.SIGKILL for worker in self._workers)
        return was_killed and cpu.memory_kills() > self._memory_kills

    def poll(self) -> Outcome | None:
        """How the workers have ended, or None while they are at work."""
        self._update()
        failed = [(each, each.mailbox.last_words()) for each in self._workers if each.status]
        for each, _ in failed:
            if each.status and -each.status in signals.STOP:  # it had not yet begun to train
                return Left(signal.Signals(-each.status), "")
        left = [said for _, said in failed if said.get("kind") == "stopped"]
        if unsaved := [said for said in left if not said["cause"]]:
            return Left(signal.Signals(unsaved[0]["signal"]), "")
        faults = [self._fault(each, said) for each, said in failed if said not in left]
        hangs = self._hangs()
        self.hangs = [] if faults else hangs
        if faults or hangs:
            return first_cause(faults + hangs)
        if self._running():
            return None
        if not left:
            return Finished()
        causes = (signal.Signals(said["signal"]) for said in left if said["signal"])
        return Left(next(causes, None), left[0]["cause"], left[0].get("flops_per_s"))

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
        return [worker for worker in self._workers if worker.status is None]

    def _update(self) -> None:
        running = self._running()
        ended = self._nursery.statuses([worker.pid for worker in running])
        for worker in running:
            worker.status = ended.get(worker.pid)
            worker.pulse = worker.mailbox.pulse() or worker.pulse

    def _fault(self, worker: _Worker, said: dict[str, Any]) -> Fault:
        where = (worker.rank, worker.pulse.step, self._host)
        if said:
            return Fault(
                said["kind"], said["cause"], *where, [], said["time"], said.get("is_echo", False)
            )
        # NCCL's watchdog aborts a healthy rank whose peer has gone.
        cause, is_echo = describe_exit(worker.status or 0), worker.status == -signal.SIGABRT
        return Fault("killed", cause, *where, worker.pulse.stack, is_echo=is_echo)

    def _hangs(self) -> list[Fault]:
        """Once any is overdue: those that are frozen, or else all that still run."""
        now, running = time.monotonic(), self._running()
        if all(now < min(w.pulse.deadline, w.pulse.time + self._silence_s) for w in running):
            return []
        faults = []
        for worker in running:
            pulse = worker.pulse
            is_frozen = now - pulse.time > min(_FROZEN_AFTER_S, self._silence_s / 2)
            is_echo = not is_frozen and is_waiting(pulse.stack)
            cause, since = ("froze", 0) if is_frozen else ("hung", pulse.deadline)
            where = (worker.rank, pulse.step, self._host, pulse.stack)
            faults.append(Fault("hung", cause, *where, since, is_echo, pulse.collectives))
        return [each for each in faults if each.cause == "froze"] or faults
