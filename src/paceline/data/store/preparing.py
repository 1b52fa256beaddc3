"""Tokenise parts in worker processes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from multiprocessing.connection import wait
from typing import Any

from paceline.data.store.parts import DataPart
from paceline.data.store.store import Preprocessor, Store
from paceline.runtime import signals
from paceline.runtime.process import LocalWorker, WorkerLost
from paceline.spec.errors import RunError
from paceline.spec.model.source import ModelSource
from paceline.spec.settings.sections import RunSettings


def write_parts(
    store: Store, parts: Sequence[DataPart], reading: Preprocessor, cores: int
) -> Iterator[int]:
    left, count = iter(parts), min(len(parts), cores)
    threads = {"RAYON_NUM_THREADS": str(-(-cores // max(count, 1))), "OMP_NUM_THREADS": "1"}
    with ExitStack() as cleanup:
        workers = [cleanup.enter_context(closing(LocalWorker(threads))) for _ in range(count)]
        busy: dict[Any, LocalWorker] = {each.connection: each for each in workers}
        try:
            for each in workers:
                each.send(_PartWriter, store, reading.settings, reading.model)
            while busy:
                result = (worker := busy[wait(busy)[0]]).receive()
                if part := next(left, None):
                    worker.send(_PartWriter.write, part)
                else:
                    del busy[worker.connection]
                if result is not None:
                    yield result
        except WorkerLost as lost:
            raise RunError(f"A worker {lost.cause}. The same command goes on from there.") from None


class _PartWriter:
    def __init__(self, store: Store, settings: RunSettings, model: ModelSource) -> None:
        signals.end_with_parent()
        self._store, self._reading = store, Preprocessor(settings, model)

    def write(self, part: DataPart) -> int:
        try:
            return self._store.write_part(part, self._reading)
        except OSError as error:
            raise RunError(f"{self._store.folder} cannot be written: {error.strerror}.") from None
