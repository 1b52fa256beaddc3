"""Train, and preview what would be trained on."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.planner.clusters import load_cluster
from paceline.planner.layouts import given_layout
from paceline.spec.architecture import config_notices
from paceline.spec.cluster import Cluster
from paceline.spec.consistency import require_consistent
from paceline.spec.errors import UserError
from paceline.spec.layout import Layout
from paceline.spec.preview import Preview
from paceline.spec.run_folder import RunFolder, TrainResult
from paceline.spec.settings import RunSettings
from paceline.spec.source import ModelSource, locate_model

if TYPE_CHECKING:
    from paceline.data.run_data import RunData
    from paceline.runtime.world import World
    from paceline.train.job import Job

logger = logging.getLogger(__name__)


def preview(settings: RunSettings, samples: int = 3) -> Preview:
    """Read and tokenise the data as `train` would, without fetching weights or loading torch."""
    from paceline.data.preview import preview_data
    from paceline.data.run_data import RunData
    from paceline.data.tokenizer import Tokenizer

    _require(settings, needs_output=False)
    source = locate_model(settings.model.name, settings.model.revision, weights=False)
    require_consistent(settings, source.architecture)
    given_layout(settings.parallel, _worker_count(settings, 1, 1), source.architecture)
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
    from paceline.train.loop import run, work

    if (launched_size() or 1) == 1 and (workers := _worker_count(settings, 1, 1)) > 1:
        require_gpus(workers)
        folder = _start(settings, workers, World(default_device(), node_size=workers)).folder
        launch_workers(work, folder, workers)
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
    found = world.agree(lambda: _cluster(settings, workers, world.node_size))
    cluster = world.first(lambda: found)  # so that all ranks make the same plan
    job = world.agree(lambda: prepare_job(settings, cluster))
    world.agree(lambda: folder.create(job.settings) if is_first else None)
    folder.path.mkdir(parents=True, exist_ok=True)  # on a node that does not share rank 0's disk
    if not is_first:
        return job
    folder.record_plan(job.plan_record)
    notices = _notices(settings, job.source, job.data)
    if not job.plan.fits:
        notices.append(
            f"This run is predicted to need {job.plan.peak_memory_gib:.1f} GiB on a device of "
            f"{cluster.device.memory_gib:.1f} GiB. `paceline plan` says what would fit."
        )
    for notice in notices:
        logger.warning("%s", notice)
        folder.record_event("notice", text=notice)
    return job


def _cluster(settings: RunSettings, workers: int, node_size: int) -> Cluster:
    from paceline.measure.at_hand import cluster_at_hand

    here = cluster_at_hand(workers, node_size)
    if settings.parallel.cluster is None:
        return here
    named = load_cluster(settings.parallel.cluster)
    if named.device.kind == here.device.kind:
        return named.with_devices(workers)
    logger.warning("--cluster describes other devices than these, so the plan is for these.")
    return here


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


def _notices(settings: RunSettings, source: ModelSource, data: "RunData") -> list[str]:
    notices = [*config_notices(source.config), *data.notices]
    if data.seq_len > (context := source.architecture.rope.max_positions):
        notices.append(f"--seq-len {data.seq_len} is past the model's context of {context} tokens.")
    if (settings.optimizer.warmup_steps or 0) > data.order.steps:
        notices.append(f"The run ends at step {data.order.steps}, before its warm-up does.")
    return notices
