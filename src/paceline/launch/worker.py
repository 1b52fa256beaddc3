"""The main function of a worker process, and its reports to the launcher."""

import atexit
import dataclasses
import faulthandler
import json
import logging
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from paceline.launch.supervisor import describe_error
from paceline.runtime.heartbeat import Heartbeat, WorkerStatus
from paceline.runtime.joining import join_world
from paceline.runtime.world import World
from paceline.spec.errors import Quarantined, Stopped
from paceline.spec.terminal import log_handler

Work = Callable[[World, Heartbeat], object]

_STATUS_BYTES = 16384


@dataclass(frozen=True)
class Mailbox:
    """The files in which a worker leaves its status and its exit report for its launcher."""

    path: Path

    def open(self) -> int:
        return os.open(self.path.with_suffix(".status"), os.O_WRONLY | os.O_CREAT, 0o600)

    def post_status(self, descriptor: int, status: WorkerStatus) -> None:
        """Overwrite the status in place, so that this still works once the disk is full."""
        with suppress(OSError):
            os.pwrite(descriptor, json.dumps(vars(status)).encode().ljust(_STATUS_BYTES), 0)

    def status(self) -> WorkerStatus | None:
        """The latest status, or None if there is none yet or it is being written."""
        content = self._read(".status")
        names = {each.name for each in dataclasses.fields(WorkerStatus)}
        return WorkerStatus(**content) if content.keys() == names else None

    def post_exit_report(self, **report: Any) -> None:
        with suppress(OSError):
            self.path.with_suffix(".last").write_text(json.dumps(report))

    def exit_report(self) -> dict[str, Any]:
        return self._read(".last")

    def _read(self, suffix: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.path.with_suffix(suffix).read_bytes()))
        except (OSError, ValueError):
            return {}


@dataclass(frozen=True)
class WorkerArgs:
    work: bytes
    """A pickled `Work`, from this worker's own launcher."""
    environment: dict[str, str]
    mailbox: Mailbox


def main(args: WorkerArgs) -> NoReturn:
    os.environ.update(args.environment)
    faulthandler.enable()
    logging.getLogger("paceline").addHandler(log_handler())
    mailbox = args.mailbox
    # It beats until the process is gone, since even an exit can hang.
    heartbeat = Heartbeat(partial(mailbox.post_status, mailbox.open())).__enter__()
    try:
        with join_world() as world:
            pickle.loads(args.work)(world, heartbeat)
    except KeyboardInterrupt as stop:
        cause = stop.cause if isinstance(stop, Stopped) else signal.SIGINT
        needed = stop.flops_per_s if isinstance(stop, Quarantined) else None
        _leave(mailbox, kind="stopped", cause=str(stop), signal=cause, flops_per_s=needed)
    except Exception as error:
        _leave(mailbox, **describe_error(error))
    # As multiprocessing does. gloo's threads may abort while an interpreter is torn down.
    atexit._run_exitfuncs()
    _exit(0)


def _leave(mailbox: Mailbox, **report: object) -> NoReturn:
    mailbox.post_exit_report(time=time.monotonic(), **report)
    _exit(1)  # a normal exit could wait on a collective


def _exit(status: int) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
