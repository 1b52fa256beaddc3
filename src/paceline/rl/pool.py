"""Processes that run a user's functions, each of which may raise, hang or take its process down."""

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Concatenate, ParamSpec, TypeVar

from paceline.rl.functions import Functions, users_traceback
from paceline.spec.errors import UserError

P = ParamSpec("P")
R = TypeVar("R")

_LOADING_S, _GRACE_S, _MOST_CHARS = 600.0, 5.0, 4000


class Failure(Exception):
    """Of one call. Its last line is the cause, and the lines above say where."""


class Pool(ThreadPoolExecutor):
    """Each of its threads has a process, which `call` uses. One that is lost is replaced."""

    def __init__(
        self, size: int, rewards: Sequence[str], environment: str | None, timeout_s: float
    ) -> None:
        super().__init__(size, "rewards")
        self._names, self._timeout_s = (rewards, environment), timeout_s
        self._workers: dict[int, _Worker] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def call(
        self, method: Callable[Concatenate[Functions, P], R], *arguments: P.args, **named: P.kwargs
    ) -> R:
        """For the work that is submitted to the pool."""
        with self._lock:
            if self._is_closed:
                raise Failure("The run is over.")
            worker = self._workers.get(thread := threading.get_ident())
            if is_new := worker is None or worker.is_gone:
                worker = self._workers[thread] = _Worker()
        assert worker is not None
        if is_new:
            worker.ask(Functions, self._names, _LOADING_S)
        result: R = worker.ask(method, arguments, self._timeout_s)
        return result

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for each in self._workers.values():
            each.kill()
        self.shutdown(cancel_futures=True)
        for each in self._workers.values():
            each.close()


class _Worker:
    def __init__(self) -> None:
        self._line, theirs = Pipe()
        self._stack, self.is_gone = tempfile.TemporaryFile(), False  # noqa: SIM115
        handles = [theirs.fileno(), self._stack.fileno()]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, handles)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a reward prints must not spoil --json
                pass_fds=handles,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )

    def ask(self, function: Callable[..., Any], arguments: Any, timeout_s: float) -> Any:
        try:
            self._line.send((function, arguments, timeout_s))
            if not self._line.poll(timeout_s + _GRACE_S):
                raise EOFError
            outcome = self._line.recv()
        except (EOFError, OSError):
            raise Failure(self._last_words(timeout_s)) from None
        if isinstance(outcome, UserError):  # from loading, without which it is of no use
            self.close()
            raise outcome
        if isinstance(outcome, str):
            raise Failure(outcome[-_MOST_CHARS:])
        return outcome[0]

    def kill(self) -> None:
        """With whatever it has started."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._line.close()
        self._stack.close()
        self.is_gone = True

    def _last_words(self, timeout_s: float) -> str:
        self._stack.seek(0)
        lines = self._stack.read(1 << 16).decode(errors="replace").splitlines()
        self.close()
        own = (os.path.dirname(__file__), "<frozen")  # noqa: PTH120
        frames = [x for x in lines if x.startswith("  File") and not x[8:].startswith(own)]
        is_late = bool(lines) and lines[0].startswith("Timeout")
        cause = (
            f"It took more than rl.timeout_s = {timeout_s:g}." if is_late else "Its process died."
        )
        return "\n".join([*frames[::-1], cause])[-_MOST_CHARS:]


def _serve(line: Connection, stack: int) -> None:
    """It ends itself when a call is late, whatever holds the interpreter, so none is left over."""
    faulthandler.enable(stack)
    functions = None
    with suppress(EOFError, OSError):
        while True:
            function, arguments, timeout_s = line.recv()
            faulthandler.dump_traceback_later(timeout_s, exit=True, file=stack)
            outcome: Any
            try:
                if functions is None:
                    functions, outcome = function(*arguments), [None]
                else:
                    outcome = [function(functions, *arguments)]
            except (Exception, SystemExit) as error:
                is_mistake = functions is None and isinstance(error, UserError)
                outcome = error if is_mistake else users_traceback()
            faulthandler.cancel_dump_traceback_later()
            line.send(outcome)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
