"""Record PyTorch profiler traces of chosen steps, on every rank."""

import gzip
import logging
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.profiler import profile, record_function

from paceline.runtime.backend import backend_of
from paceline.runtime.stopwatch import STOPWATCH
from paceline.runtime.world import World
from paceline.spec.run.folder import RunFolder
from paceline.train.trainer import Callback, Control, Trainer

logger = logging.getLogger(__name__)


class Profiler(Callback):
    """Consecutive steps share one trace."""

    def __init__(self, chosen: Sequence[range], folder: RunFolder, world: World) -> None:
        self._chosen, self._folder, self._world = chosen, folder, world
        self._profile: profile | None = None
        self._first, self._labels = 0, ExitStack()

    def on_step_begin(self, trainer: Trainer, control: Control) -> None:
        control.is_traced = self._is_profiled(step := trainer.progress.step + 1)
        if not control.is_traced:
            return
        if self._profile is None:
            activities = backend_of(self._world.device).profiler_activities
            self._profile, self._first = profile(activities=activities, record_shapes=True), step
            self._profile.start()
            self._world.gather(None)  # or the ranks' different start-up times would look like lag
        self._labels.enter_context(record_function(f"ProfilerStep#{step}"))
        self._labels.enter_context(STOPWATCH.labelling())

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], control: Control) -> None:
        self._labels.close()
        if trainer.is_done or not self._is_profiled(trainer.progress.step + 1):
            self.on_train_end(trainer)

    def close(self) -> None:
        self._labels.close()
        if self._profile is not None:
            self._profile.stop()

    def _is_profiled(self, step: int) -> bool:
        return any(step in each for each in self._chosen)

    def on_train_end(self, trainer: Trainer) -> None:
        """Write the trace that is under way, if one is."""
        if self._profile is None:
            return
        step = trainer.progress.step
        trainer.watchdog.allow_long_wait()
        recorded, self._profile = self._profile, None
        recorded.stop()
        folder = self._folder.traces_dir / f"steps-{self._first}-{step}"
        path = folder / f"rank-{self._world.rank}.json.gz"
        try:
            _export(recorded, path)
        except (OSError, RuntimeError) as error:
            logger.warning("%s cannot be written: %s", path, error)
        self._world.gather(None)
        if self._world.rank == 0:
            self._folder.record_event("profiled", step=step, first_step=self._first)


def _export(recorded: profile, path: Path) -> None:
    """Write the trace atomically, with fast gzip. PyTorch's own uses the slowest level."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as name:
        plain, gzipped = Path(name, "plain"), Path(name, "gzipped")
        recorded.export_chrome_trace(str(plain))
        with plain.open("rb") as source, gzip.open(gzipped, "wb", 1) as target:
            shutil.copyfileobj(source, target)
        gzipped.replace(path)
