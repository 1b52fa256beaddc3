"""A process that imports PyTorch once, and then forks workers on request.

Imports are most of the time that a restart takes. multiprocessing's fork server would do the same,
but it runs the user's main module again in each child. The nursery never touches a GPU or starts a
thread pool, so it is safe to fork.
"""

import importlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from paceline.launch import worker
from paceline.launch.worker import Assignment
from paceline.runtime import compat, signals


class Nursery:
    def __init__(self, module: str) -> None:
        """Start to import `module` in the background."""
        self._module = module
        self._start()

    def fork(self, assignment: Assignment) -> int | None:
        """The worker's process id, or None if the nursery died just now."""
        if self._process.poll() is not None:
            self._start()
        pid: int | None = self._ask(assignment)
        return pid

    def statuses(self, pids: Sequence[int]) -> dict[int, int]:
        """Of those workers that have ended. As in `subprocess`, a signal's number is negated."""
        ended: dict[int, int] | None = self._ask(list(pids))
        return dict.fromkeys(pids, -signal.SIGKILL) if ended is None else ended

    def close(self) -> None:
        """Its workers end with it."""
        self._connection.close()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        # -P keeps the user's own files, such as a tokenizers.py, off the workers' import path.
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), self._module]
        with theirs:
            # A session of its own, so that Ctrl-C reaches only the launcher.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def _ask(self, request: object) -> Any:
        try:
            self._connection.send(request)
            return self._connection.recv()
        except (EOFError, OSError):
            self.close()
            return None


def _serve(connection: Connection) -> Assignment | None:
    """Returns in each new worker with its assignment, and here once the launcher is gone."""
    ended: dict[int, int] = {}
    with suppress(EOFError, OSError):
        while True:
            request = connection.recv()
            if not isinstance(request, Assignment):
                with suppress(ChildProcessError):
                    while (child := os.waitpid(-1, os.WNOHANG))[0]:
                        ended[child[0]] = os.waitstatus_to_exitcode(child[1])
                connection.send({pid: ended.pop(pid) for pid in request if pid in ended})
            elif pid := os.fork():
                connection.send(pid)
            else:
                return request
    return None


def _main(descriptor: int, module: str) -> None:
    # A scheduler signals every process of a job, and the workers need their parent while they save.
    usual = {each: signal.signal(each, signal.SIG_IGN) for each in signals.STOP}
    signal.signal(signals.PAUSE, signal.SIG_IGN)
    for name in (module, *compat.LAZY_IMPORTS):
        importlib.import_module(name)
    with Connection(descriptor) as connection:
        assignment = _serve(connection)
    if assignment is None:
        os.killpg(0, signal.SIGKILL)  # the launcher was killed outright, so end all that it began
        return
    signals.end_with_parent()
    for each, handler in usual.items():
        signal.signal(each, handler)
    worker.main(assignment)


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2])
