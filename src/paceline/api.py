"""Paceline's public Python API. Every other module is private, and may change in any release.

from paceline import api

settings = api.load_settings("run.toml", {"optimizer.lr": 1e-4})
result = api.train(settings)
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.data.preview import Passage, Preview, preview_data
from paceline.data.run_data import RunData
from paceline.data.tokenizer import Tokenizer
from paceline.planner.layouts import choose_layout
from paceline.spec.architecture import config_notices
from paceline.spec.consistency import require_consistent
from paceline.spec.errors import RunError, UserError
from paceline.spec.layout import Layout
from paceline.spec.run_file import load_settings
from paceline.spec.run_folder import RunFolder, TrainResult
from paceline.spec.settings import RunSettings
from paceline.spec.source import ModelSource, locate_model

if TYPE_CHECKING:
    from paceline.runtime.world import World
    from paceline.train.job import Job

__all__ = [
    "Passage",
    "Preview",
    "RunError",
    "RunSettings",
    "TrainResult",
    "UserError",
    "load_settings",
    "preview",
    "train",
]

logger = logging.getLogger(__name__)


def preview(settings: RunSettings, samples: int = 3) -> Preview:
    """Read and tokenise the data as `train` would, without fetching weights or loading torch."""
    _require(settings, needs_output=False)
    source = locate_model(settings.model.name, settings.model.revision, weights=False)
    require_consistent(settings, source.architecture)
    choose_layout(settings.parallel, _worker_count(settings, 1, 1), source.architecture)
    data = RunData(settings, source)
    return preview_data(data, Tokenizer(source), _notices(settings, source, data), samples)


def train(settings: RunSettings) -> TrainResult:
    """Train, and leave the model and the run's records in `settings.output.dir`.

    Under a launcher such as torchrun, every worker calls this, and they train together.
    Raises `UserError` before step 1 for a mistake in the input, and `RunError` later.
    """
    _require(settings, needs_output=True)

    from paceline.launch.local import launch_workers
    from paceline.runtime.world import (
        World,
        default_device,
        join_world,
        launched_size,
        require_gpus,
    )
    from paceline.train.loop import run

    if (launched_size() or 1) == 1 and (workers := _worker_count(settings, 1, 1)) > 1:
        require_gpus(workers)
        folder = _start(settings, workers, World(default_device())).folder
        launch_workers("paceline.train.worker", folder, workers)
        return folder.result()
    with join_world() as world:
        job = _start(settings, _worker_count(settings, world.size, world.node_size), world)
        run(job, world)
        return world.first(job.folder.result)


def _start(settings: RunSettings, workers: int, world: "World") -> "Job":
    """Check everything on every rank, and only then make the run folder."""
    from paceline.train.job import prepare_job

    folder, is_first = RunFolder(Path(settings.output.dir).expanduser()), world.rank == 0
    world.agree(lambda: folder.require_unused() if is_first else None)
    job = world.agree(lambda: prepare_job(settings, workers))
    world.agree(lambda: folder.create(job.settings) if is_first else None)
    folder.path.mkdir(parents=True, exist_ok=True)  # on a node that does not share rank 0's disk
    for notice in _notices(settings, job.source, job.data) if is_first else ():
        logger.warning("%s", notice)
        folder.record_event("notice", text=notice)
    return job


def _worker_count(settings: RunSettings, launched: int, on_this_node: int) -> int:
    asked = settings.parallel.devices
    if launched == 1:
        layout = settings.parallel.layout
        return asked or (1 if layout == "auto" else Layout.parse(layout).devices)
    if asked not in (None, launched, on_this_node):
        raise UserError(f"--devices is {asked}, but the launcher started {launched} workers.")
    return launched


def _require(settings: RunSettings, needs_output: bool) -> None:
    needed = {
        "--model": settings.model.name,
        "--data": settings.data.train,
        "--out": settings.output.dir or not needs_output,
    }
    if missing := [flag for flag, value in needed.items() if not value]:
        raise UserError(f"Give {' and '.join(missing)}, as flags or in a run file.")


def _notices(settings: RunSettings, source: ModelSource, data: RunData) -> list[str]:
    notices = [*config_notices(source.config), *data.notices]
    if data.seq_len > (context := source.architecture.rope.max_positions):
        notices.append(f"--seq-len {data.seq_len} is past the model's context of {context} tokens.")
    if (settings.optimizer.warmup_steps or 0) > data.order.steps:
        notices.append(f"The run ends at step {data.order.steps}, before its warm-up does.")
    return notices
