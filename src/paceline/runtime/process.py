"""Worker processes: the one way in which Paceline starts, calls and ends one.

A worker holds one object. The first call creates it, and later calls get it as their first
argument. `ray_cluster.RayWorker` has the same interface on a Ray cluster.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from paceline.spec.errors import RunError, UserError

_GRACE_S, _MOST_STACK_BYTES = 5.0, 1 << 16


class WorkerLost(Exception):
    """A worker has died, hung or raised an unexpected error. `cause` says which."""

    def __init__(self, cause: str, details: str = "") -> None:
        super().__init__(cause, details)
        self.cause, self.details = cause, details

    def __str__(self) -> str:
        return f"A worker {self.cause}.\n{self.details}".strip()


class Worker(ABC):
    """Calls run in the order that they are sent, and their results are received in that order."""

    @abstractmethod
    def send(self, function: Callable[..., Any], *arguments: Any) -> None: ...

    @abstractmethod
    def receive(self, timeout_s: float | None = None) -> Any:
        """The next result. It raises the call's `UserError` or `RunError`, or `WorkerLost`."""

    @abstractmethod
    def close(self) -> None:
        """Kill the worker, and any processes that it has started."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.send(function, *arguments)
        return self.receive()


class Host:
    """The worker's side of the protocol: it holds the object and runs the calls."""

    held: Any = None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """The result, or the error to raise in the caller."""
        try:
            if self.held is not None:
                return function(self.held, *arguments)
            self.held = function(*arguments)
        except (UserError, RunError) as error:
            return error
        except Exception as error:
            return WorkerLost(f"failed with {error!r}", traceback.format_exc())
        return None


class LocalWorker(Worker):
    """A process on this machine, in a session of its own, so that Ctrl-C reaches only its parent.

    When the parent hangs up or dies, it calls its object's `close`, if there is one, and exits.
    """

    def __init__(self, environment: Mapping[str, str] = {}, stdout: int | None = 2) -> None:
        """By default its stdout goes to stderr, where it cannot corrupt `--json`."""
        self.connection, theirs = Pipe()
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115
        handles = [theirs.fileno(), self._stack.fileno()]
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps the user's own files, such as a tokenizers.py, off the import path.
                [sys.executable, "-P", "-c", f"import {__name__} as x; x.serve(*{handles})"],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                pass_fds=handles,
                env={**os.environ, **paths, **environment},
                start_new_session=True,
            )

    def send(self, function: Callable[..., Any], *arguments: Any, timeout_s: float = 0) -> None:
        """Send a call. If that outlasts `timeout_s`, the worker dumps its stack and exits."""
        self._post(function, arguments, timeout_s, True)

    def notify(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Send a call that has no result. An error in it ends the worker."""
        self._post(function, arguments, 0, False)

    def receive(self, timeout_s: float | None = None) -> Any:
        try:
            if not self.connection.poll(timeout_s and timeout_s + _GRACE_S):
                raise EOFError
            result = self.connection.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if isinstance(result, Exception):
            raise result
        return result

    def kill(self) -> None:
        """Unlike `close`, this may be called while another thread waits for a result."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.process.wait()
        self.connection.close()
        self._stack.close()

    def _post(self, *message: Any) -> None:
        try:
            self.connection.send(message)
        except OSError:
            raise self._lost() from None

    def _lost(self) -> WorkerLost:
        stack = ""
        if not self._stack.closed:
            stack = os.pread(self._stack.fileno(), _MOST_STACK_BYTES, 0).decode(errors="replace")
        self.close()
        return WorkerLost("hung" if stack.startswith("Timeout") else "died", stack)


def serve(descriptor: int, stack: int) -> None:
    """The main function of a `LocalWorker`."""
    faulthandler.enable(stack)
    connection, host = Connection(descriptor), Host()
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)  # or its death would go unseen
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments, timeout_s, has_result = connection.recv()
            if timeout_s:
                faulthandler.dump_traceback_later(timeout_s, exit=True, file=stack)
            result = host.call(function, arguments)
            faulthandler.cancel_dump_traceback_later()
            if has_result:
                connection.send(result)
            elif isinstance(result, Exception):
                print(result, file=sys.stderr, flush=True)
                os._exit(1)  # a normal exit could wait on a collective
    getattr(host.held, "close", lambda: None)()
