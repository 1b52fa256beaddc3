"""The thread that runs the engine, and the jobs that the server hands it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from paceline.inference.completion import Completion, Ending, Progress
from paceline.inference.engine import Engine
from paceline.runtime import cpu
from paceline.serve.metrics import Metrics
from paceline.spec.errors import RunError

logger = logging.getLogger(__name__)

_IDLE_S = 0.5


class Piece(NamedTuple):
    """What one of a job's completions has gained."""

    choice: int
    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    finish_reason: Ending | None
    error: str | None


class Job:
    """One request. It is made on the event loop, and its pieces arrive there."""

    def __init__(self, progress: list[Progress], is_streamed: bool, arrived: float) -> None:
        self.progress, self._is_streamed, self.arrived = progress, is_streamed, arrived
        self.completions = [each.completion for each in progress]
        self.pieces: asyncio.Queue[Piece] = asyncio.Queue()
        self._loop, self._sent = asyncio.get_running_loop(), [(0, 0)] * len(progress)

    def tell(self, choice: int) -> None:
        each, (chars, count) = self.completions[choice], self._sent[choice]
        # Tokens are held with their text, so that those of half a character go with all of it.
        if each.finish_reason or (self._is_streamed and len(each.text) > chars):
            self._sent[choice] = len(each.text), len(each.tokens)
            lists = each.tokens[count:], each.logprobs[count:], each.top_logprobs[count:]
            piece = Piece(choice, each.text[chars:], *lists, each.finish_reason, each.error)
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.pieces.put_nowait, piece)


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics, on_failure: Callable[[], None]) -> None:
        self._engine, self._metrics, self._on_failure = engine, metrics, on_failure
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._jobs: dict[Completion, tuple[Job, int]] = {}
        self.failure: RunError | None = None
        """Of the kind after which the engine can do nothing more."""
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        cpu.dismiss_helpers()  # those that loaded the model
        self._thread.start()

    def start(self, job: Job) -> None:
        self._orders.put(partial(self._start, job))

    def cancel(self, job: Job) -> None:
        self._orders.put(partial(self._cancel, job))

    def stop(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                if self._engine.is_busy and self._orders.empty():
                    self._tell(self._engine.step())
                elif order := self._next_order():
                    order()
                else:
                    return
            except Exception as error:
                self._give_up(error)

    def _next_order(self) -> Callable[[], None] | None:
        """A burst leaves gaps in the heap, which are given back once it is over."""
        try:
            return self._orders.get(timeout=_IDLE_S)
        except queue.Empty:
            cpu.return_memory()
            return self._orders.get()

    def _start(self, job: Job) -> None:
        self._jobs |= {each: (job, choice) for choice, each in enumerate(job.completions)}
        if self.failure:
            raise self.failure
        self._engine.start(job.progress)

    def _cancel(self, job: Job) -> None:
        if unfinished := [each for each in job.completions if each in self._jobs]:
            self._engine.cancel(unfinished)
            self._tell(unfinished)

    def _tell(self, changed: list[Completion]) -> None:
        for each in changed:
            job, choice = self._jobs.pop(each) if each.finish_reason else self._jobs[each]
            self._metrics.note(each, time.monotonic() - job.arrived)
            job.tell(choice)
            if each.error and not choice:
                logger.warning("A request has failed. %s", each.error)

    def _give_up(self, error: Exception) -> None:
        """Fail the requests under way. Later ones may still run, as after running out of memory."""
        logger.error("A step has failed: %s", error, exc_info=not isinstance(error, RunError))
        unfinished = list(self._jobs)
        with suppress(RunError):
            self._engine.cancel(unfinished)
        for each in unfinished:
            each.finish_reason, each.error = "error", "The engine failed in a step."
        self._tell(unfinished)
        if isinstance(error, RunError):
            self.failure = error
            self._on_failure()
