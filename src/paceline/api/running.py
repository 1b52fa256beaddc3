"""Run a trainer where the settings say: in this process, in workers of its own, or on Ray."""

import gc
import logging
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from paceline.api.checks import check, workers_here
from paceline.api.diagnosing import diagnose
from paceline.launch.slurm_step import join_slurm_step
from paceline.planner.catalogue.clusters import load_cluster
from paceline.runtime import ray_cluster
from paceline.spec.cluster.hosts import host_name
from paceline.spec.errors import TryAgain, UserError, require_extra
from paceline.spec.run.folder import RunFolder
from paceline.spec.run.lock import claim
from paceline.spec.run.result import TrainResult, result_of
from paceline.spec.settings.sections import RunSettings

if TYPE_CHECKING:
    from paceline.runtime.heartbeat import Pulse
    from paceline.train.start import Request, Start
    from paceline.train.trainer import Trainer

logger = logging.getLogger(__name__)


def run_training(
    kind: type["Trainer"], settings: RunSettings, accept_changes: bool, began: float
) -> TrainResult:
    from paceline.runtime.backend import gpu_count
    from paceline.runtime.world import launched_size
    from paceline.train.start import Request

    if settings.is_on_ray:
        require_extra("ray", "Running on Ray")
        ray_cluster.configure(settings.parallel.ray_address)
    elif not launched_size():
        settings = join_slurm_step(settings)
    request, parallel = Request(settings, accept_changes), settings.parallel
    if launched_size() and parallel.nodes:
        raise UserError("--nodes makes Paceline the launcher, so it cannot run under torchrun too.")
    workers = workers_here(settings, (gpu_count() or 1) if parallel.nodes else _named(settings))
    if settings.is_on_ray and not launched_size():
        return _launch_on_ray(kind, request, workers, began)
    if (launched_size() or 1) == 1 and (workers > 1 or parallel.nodes):
        return _launch(kind, request, workers, began)
    return _train_here(kind, request, began)


def _launch_on_ray(
    kind: type["Trainer"], request: "Request", workers: int, began: float
) -> TrainResult:
    from paceline.launch.on_ray import run_on_ray

    check(request.settings)  # before Ray is started
    work = partial(_train_here, kind, request, began)
    return run_on_ray(work, workers, request.settings, request.folder)


def _launch(kind: type["Trainer"], request: "Request", workers: int, began: float) -> TrainResult:
    from paceline.launch.launcher import Launcher
    from paceline.runtime.backend import local_device
    from paceline.runtime.world import World
    from paceline.train.loop import work
    from paceline.train.start import settle

    folder, parallel = request.folder, request.settings.parallel
    # Nodes are of one job if they were given the same command.
    same = request.settings.model_dump_json(exclude={"output": {"dir"}})
    job = same if parallel.rendezvous else uuid.uuid4().hex
    with (
        claim(folder, job) as is_first,
        closing(Launcher(work.__module__, workers, request.settings)) as launcher,
    ):
        alone = World(local_device(), node_size=workers)
        if _begin(settle(request, alone, workers * parallel.node_range[1]), began, is_first):
            with _reporting(folder, is_first):
                launcher.run(partial(work, kind, request), folder)
    return result_of(folder)


def _train_here(kind: type["Trainer"], request: "Request", began: float) -> TrainResult:
    from paceline.runtime.heartbeat import Heartbeat
    from paceline.runtime.joining import join_world
    from paceline.train.loop import run
    from paceline.train.start import settle

    folder, asked = request.folder, request.settings.parallel.devices
    with ExitStack() as held:
        world = held.enter_context(join_world())
        if world.size > 1 and asked not in (None, world.size, world.node_size):
            raise UserError(f"--devices is {asked}, but the launcher started {world.size} workers.")
        world.agree_on_first(lambda: held.enter_context(claim(folder, uuid.uuid4().hex)))
        watchdog = partial(_leave_if_hung, folder, world.rank) if world.size > 1 else None
        heart = held.enter_context(Heartbeat(watchdog))
        start = settle(request, world, world.size)
        is_new_job = world.rank == 0 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        has_work = _begin(start, began, is_new_job)
        held.enter_context(_reporting(folder, has_work and world.rank == 0))
        while has_work:
            try:
                run(kind, start, request, world, heart)
                break
            except TryAgain as error:
                if world.size > 1:  # the peers are in a collective, so all must be started again
                    raise
                logger.warning("%s", str(error))
            gc.collect()
            start = settle(request, world, world.size)
        return world.first(lambda: result_of(folder))


def _begin(start: "Start", began: float, is_first: bool) -> bool:
    """Whether there is anything left to do."""
    folder = start.job.folder
    if start.is_finished:
        logger.info("The run in %s is already finished.", folder.path)
    elif is_first:
        idle_s = max(began - (folder.last_written() or began), 0)
        folder.end_cut_line()
        folder.record_event("started", time=began, idle_s=idle_s)
    return not start.is_finished


@contextmanager
def _reporting(folder: RunFolder, is_wanted: bool) -> Iterator[None]:
    """Leave report.html, however the job ends."""
    try:
        yield
    finally:
        try:
            if is_wanted and folder.holds_run:
                diagnose(folder.path, html=folder.report_file)
        except Exception as error:  # which must not hide how the run ended
            logger.warning("%s was not written: %s", folder.report_file, error)


def _leave_if_hung(folder: RunFolder, rank: int, pulse: "Pulse") -> None:
    """Another launcher notices only a process that has ended."""
    from paceline.launch.faults import Fault

    if pulse.time > pulse.deadline:
        fault = Fault("hung", "hung", rank, pulse.step, host_name(), pulse.stack)
        facts = {"rank": rank, "step": fault.step, "host": fault.host, "stack": fault.stack}
        try:
            print(fault.headline + fault.details, file=sys.stderr, flush=True)
            folder.record_event("worker_lost", cause=fault.cause, **facts)
        finally:
            os._exit(1)


def _named(settings: RunSettings) -> int:
    """The devices of `--cluster`, if it is this one machine, as `probe` describes it."""
    from paceline.runtime.backend import gpu_count

    if settings.parallel.cluster is None:
        return 1
    cluster = load_cluster(settings.parallel.cluster)
    most = {"gpu": gpu_count(), "cpu": 0 if gpu_count() else cluster.per_node}
    return cluster.devices if cluster.devices <= most.get(cluster.device.kind, 0) else 1
