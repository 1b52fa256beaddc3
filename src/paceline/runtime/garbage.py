"""Collect garbage on all ranks at the same steps. Left alone, each would stall all in its turn."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from paceline.runtime.stopwatch import STOPWATCH

_STEPS_BETWEEN_FULL_COLLECTIONS = 100


@contextmanager
def on_schedule() -> Iterator[None]:
    """What exists already is never looked at. A collection that other code asks for is timed."""
    was_on = gc.isenabled()
    gc.disable()
    gc.freeze()
    gc.callbacks.append(_time)
    try:
        yield
    finally:
        gc.callbacks.remove(_time)
        gc.unfreeze()
        if was_on:
            gc.enable()


@contextmanager
def unfrozen() -> Iterator[None]:
    """Within `on_schedule`, let what existed before be collected, and then freeze anew."""
    gc.unfreeze()
    yield
    gc.collect()
    gc.freeze()


def collect(step: int) -> None:
    """The step's own garbage goes at once, as it may hold tensors."""
    gc.collect(1 if step % _STEPS_BETWEEN_FULL_COLLECTIONS else 2)


def _time(moment: str, _: object) -> None:
    if moment == "start":
        STOPWATCH.enter("gc")
    else:
        STOPWATCH.leave()
