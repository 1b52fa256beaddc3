"""Run Python's GC at the same steps on all ranks. Otherwise each rank's would stall them all."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from paceline.runtime.stopwatch import STOPWATCH

_STEPS_BETWEEN_FULL_COLLECTIONS = 100


@contextmanager
def on_schedule() -> Iterator[None]:
    """Turn automatic GC off and freeze existing objects. Explicit collections are timed."""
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
    """Within `on_schedule`, let frozen objects be collected, and then freeze again."""
    gc.unfreeze()
    yield
    gc.collect()
    gc.freeze()


def collect(step: int) -> None:
    """Collect young objects each step, as they may hold tensors, and now and then all objects."""
    gc.collect(1 if step % _STEPS_BETWEEN_FULL_COLLECTIONS else 2)


def _time(moment: str, _: object) -> None:
    if moment == "start":
        STOPWATCH.enter("gc")
    else:
        STOPWATCH.leave()
