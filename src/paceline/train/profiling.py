"""Record PyTorch profiler traces of chosen steps, on every rank."""

import gzip
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile, record_function

from paceline.runtime.backend import backend_of
from paceline.runtime.stopwatch import STOPWATCH
from paceline.runtime.world import World
from paceline.spec.run.folder import RunFolder

logger = logging.getLogger(__name__)


class Tracer:
    def __init__(
        self, chosen: Sequence[range], last_step: int, folder: RunFolder, world: World
    ) -> None:
        self._chosen, self._last_step, self._folder, self._world = chosen, last_step, folder, world
        self._profile: profile | None = None
        self._first = 0

    def takes(self, step: int) -> bool:
        return any(step in each for each in self._chosen)

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if not self.takes(step):
            yield
            return
        if self._profile is None:
            activities = backend_of(self._world.device).profiler_activities
            self._profile, self._first = profile(activities=activities, record_shapes=True), step
            self._profile.start()
            self._world.gather(None)  # starting takes each rank another time, which is no lateness
        try:
            with record_function(f"ProfilerStep#{step}"), STOPWATCH.labelling():
                yield
        except BaseException:
            self._profile.stop()
            self._profile = None
            raise
        if step == self._last_step or not self.takes(step + 1):
            self.close(step)

    def close(self, step: int) -> None:
        """Write the trace that is under way, if one is. All ranks call this together."""
        if self._profile is None:
            return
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
    """PyTorch's own gzip is at its slowest level, and a reader could meet its file half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as name:
        plain, packed = Path(name, "plain"), Path(name, "packed")
        recorded.export_chrome_trace(str(plain))
        with plain.open("rb") as source, gzip.open(packed, "wb", 1) as target:
            shutil.copyfileobj(source, target)
        packed.replace(path)
