"""A pool of processes that run a user's functions, which may raise, hang or crash."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, TypeVarTuple

from paceline.rl.functions import OWN_FRAMES, Functions, user_traceback
from paceline.runtime.process import LocalWorker, WorkerLost
from paceline.spec.errors import UserError

Ts = TypeVarTuple("Ts")
R = TypeVar("R")

_LOADING_S, _MOST_CHARS = 600.0, 4000


class Failure(Exception):
    """A call has failed. The message is a traceback whose last line is the cause."""


class Pool(ThreadPoolExecutor):
    """Each thread has a worker process, which `call` uses. A lost worker is replaced."""

    def __init__(
        self, size: int, rewards: Sequence[str], environment: str | None, timeout_s: float
    ) -> None:
        super().__init__(size, "rewards")
        self._names, self._timeout_s = (rewards, environment), timeout_s
        self._workers: dict[int, LocalWorker] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def call(self, method: Callable[[Functions, *Ts], R], *arguments: *Ts) -> R:
        """Call a method of the user's functions, from work that was submitted to the pool."""
        with self._lock:
            if self._is_closed:
                raise Failure("The run is over.")
            worker = self._workers.get(thread := threading.get_ident())
            if is_new := worker is None or worker.connection.closed:
                worker = self._workers[thread] = LocalWorker()
        assert worker is not None
        try:
            if is_new:
                _ask(worker, _load, self._names, _LOADING_S)
        except (Failure, UserError):
            worker.close()
            raise
        result: R = _ask(worker, _guarded, (method, *arguments), self._timeout_s)
        return result

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for each in self._workers.values():
            each.kill()
        self.shutdown(cancel_futures=True)
        for each in self._workers.values():
            each.close()


def _ask(worker: LocalWorker, function: Callable[..., Any], given: Any, timeout_s: float) -> Any:
    try:
        worker.send(function, *given, timeout_s=timeout_s)
        return worker.receive(timeout_s)
    except WorkerLost as lost:
        lines = lost.details.splitlines()
        frames = [x for x in lines if x.startswith("  File") and not x[8:].startswith(OWN_FRAMES)]
        late = f"It took more than rl.timeout_s = {timeout_s:g}."
        cause = late if lost.cause == "hung" else "Its process died."
        raise Failure("\n".join([*frames[::-1], cause])[-_MOST_CHARS:]) from None


def _load(rewards: Sequence[str], environment: str | None) -> Functions:
    try:
        return Functions(rewards, environment)
    except UserError:
        raise
    except (Exception, SystemExit):
        raise UserError(
            f"The rewards or the environment cannot be loaded.\n{user_traceback()[-_MOST_CHARS:]}"
        ) from None


def _guarded(functions: Functions, method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(functions, *arguments)
    except (Exception, SystemExit):
        return Failure(user_traceback()[-_MOST_CHARS:])
