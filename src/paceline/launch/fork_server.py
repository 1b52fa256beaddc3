"""A process that imports PyTorch once, and then forks workers on request.

Imports are most of the time that a restart takes. multiprocessing's fork server would do the same,
but it runs the user's main module again in each child. This one never touches a GPU or starts a
thread pool, so it is safe to fork.
"""

import gc
import importlib
import os
import signal
from collections.abc import Sequence
from contextlib import suppress

from paceline.launch import worker
from paceline.runtime import compat, signals
from paceline.runtime.process import LocalWorker, WorkerLost


class ForkServer:
    def __init__(self, modules: Sequence[str]) -> None:
        """Start to import `modules` in the background."""
        self._modules = modules
        self._start()

    def fork(self, args: worker.WorkerArgs) -> int | None:
        """The new worker's process id, or None if the server died just now."""
        if self._server.process.poll() is not None:
            self._start()
        with suppress(WorkerLost):
            return int(self._server.call(_Server.fork, args))
        return None

    def statuses(self, pids: Sequence[int]) -> dict[int, int]:
        """The exit codes of the workers that have ended. A signal's is negative."""
        with suppress(WorkerLost):
            return dict(self._server.call(_Server.reap, pids))
        return dict.fromkeys(pids, -signal.SIGKILL)

    def close(self) -> None:
        """Stop the server, and its workers with it."""
        self._server.close()

    def _start(self) -> None:
        self._server = LocalWorker(stdout=None)
        self._server.notify(_Server, self._modules)


class _Server:
    def __init__(self, modules: Sequence[str]) -> None:
        # A scheduler signals every process of a job, and workers need their parent while they save.
        self._handlers = {each: signal.signal(each, signal.SIG_IGN) for each in signals.STOP}
        signal.signal(signals.PAUSE, signal.SIG_IGN)
        gc.disable()  # imports leave little garbage, and collections make them a tenth slower
        for name in (*modules, *compat.LAZY_IMPORTS):
            importlib.import_module(name)
        gc.freeze()
        gc.enable()
        self._ended: dict[int, int] = {}

    def fork(self, args: worker.WorkerArgs) -> int:
        if (pid := os.fork()) == 0:
            signals.end_with_parent()
            for each, handler in self._handlers.items():
                signal.signal(each, handler)
            worker.main(args)
        return pid

    def reap(self, pids: Sequence[int]) -> dict[int, int]:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                self._ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        return {pid: self._ended.pop(pid) for pid in pids if pid in self._ended}

    def close(self) -> None:
        os.killpg(0, signal.SIGKILL)  # the launcher was killed outright, so end all that it began
