"""Run a job's workers as Ray actors, and start them all again when one is lost."""

import itertools
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from paceline.runtime import ray_cluster, secret, signals
from paceline.spec.errors import RunError, Stopped, TryAgain, UserError
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import RunSettings
from paceline.spec.terminal import log_handler

T = TypeVar("T")

logger = logging.getLogger(__name__)

_VISIBLE_DEVICES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_MOST_FAULTS_AT_ONE_STEP, _GLANCE_S, _PATIENCE_S = 3, 0.25, 15.0


def run_on_ray(work: Callable[[], T], workers: int, settings: RunSettings, folder: RunFolder) -> T:
    """Rank 0's result. Each calls `work` as under torchrun, and room is left for the samplers."""
    with ray_cluster.connected(settings.parallel.ray_address):
        samplers = settings.rl.samplers if settings.rl.placement == "apart" else 0
        share, steps = ray_cluster.share_of_each(workers + samplers), list[int]()
        for restarts in itertools.count():
            try:
                with _actors(workers, share) as actors:
                    return _attempt(work, actors, restarts)
            except TryAgain as error:  # each try differs from the last, and they know when to stop
                logger.warning("%s", error)
                continue
            except (RayActorError, RayTaskError) as error:
                cause = "died" if isinstance(error, RayActorError) else f"failed: {error}"
            steps.append(step := max((each["step"] for each in folder.metrics()), default=0) + 1)
            if folder.holds_run:
                folder.record_event("worker_lost", step=step, cause=cause)
            is_stuck = steps[-_MOST_FAULTS_AT_ONE_STEP:].count(step) == _MOST_FAULTS_AT_ONE_STEP
            if is_stuck or len(steps) - 1 == settings.recovery.max_restarts:
                break
            logger.warning("A worker %s. The workers start again.", cause.partition(":")[0])
    raise RunError(f"The run stops after {restarts} restarts. At step {step}, a worker {cause}")


@contextmanager
def _actors(count: int, share: dict[str, float]) -> Iterator[list[Any]]:
    """In a placement group, so that two jobs never hold half of their workers each."""
    bundle = {"CPU": share["num_cpus"], "GPU": share.get("num_gpus", 0)}
    group = ray.util.placement_group([{key: x for key, x in bundle.items() if x}] * count, "PACK")
    try:
        if not group.wait(_PATIENCE_S):
            logger.info("Waiting for Ray to have room for the workers.")
        start = ray.remote(**share, scheduling_strategy=PlacementGroupSchedulingStrategy(group))
        yield [start(_Worker).remote() for _ in range(count)]
    finally:
        ray.util.remove_placement_group(group)  # which ends its actors


def _attempt(work: Callable[[], T], actors: list[Any], restarts: int) -> T:
    places = ray.get([each.whereabouts.remote() for each in actors])
    order = sorted(range(len(actors)), key=lambda n: (places[n]["node"], places[n]["gpus"]))
    actors, places = [actors[n] for n in order], [places[n] for n in order]
    shared = {
        secret.VARIABLE: secret.new_secret(),
        "MASTER_ADDR": places[0]["address"],
        "MASTER_PORT": str(places[0]["port"]),
        "WORLD_SIZE": str(len(actors)),
        "TORCHELASTIC_RESTART_COUNT": str(restarts),
    }
    calls = [
        actor.run.remote(work, shared | own | {"RANK": str(rank)}, str(Path.cwd()))
        for rank, (actor, own) in enumerate(zip(actors, node_environments(places), strict=True))
    ]
    messenger = _messenger(places[0]["node"])
    stop, pending, is_passed_on = signals.StopRequest(), calls, False
    with signals.handling(stop, *signals.STOP):
        while pending:
            if stop.cause and not is_passed_on:
                messenger.terminate.remote(places[0]["pid"])
                is_passed_on = True
            done, pending = ray.wait(pending, timeout=_GLANCE_S)
            try:
                outcomes = ray.get(done)
            except RayActorError:
                if stop.cause:  # it had not got as far as handling signals
                    raise Stopped(stop.cause) from None
                raise
            for kind, message in (each for each in outcomes if isinstance(each, tuple)):
                raise Stopped(stop.cause, message) if kind is Stopped else kind(message)
        result: T = ray.get(calls[0])
        return result


def node_environments(places: list[dict[str, Any]]) -> list[dict[str, str]]:
    """For workers in the order of their nodes. If those have unlike counts, each stands alone."""
    nodes = [[*same] for _, same in itertools.groupby(places, lambda each: each["node"])]
    if len({*map(len, nodes)}) > 1:
        nodes = [[each] for each in places]
    environments = []
    for node in nodes:
        # NCCL reaches a neighbour's memory directly only if it can see that GPU.
        gpus = ",".join(each["gpus"] for each in node if each["gpus"])
        shared = {"LOCAL_WORLD_SIZE": str(len(node)), node[0]["variable"]: gpus}
        environments += [shared | {"LOCAL_RANK": str(number)} for number in range(len(node))]
    return environments


def _messenger(node: str) -> Any:
    """It passes a stop on to a busy worker. It starts ahead of need, which takes seconds."""

    class Messenger:  # local, so Ray sends it by value and its process imports no torch
        def terminate(self, pid: int) -> None:
            os.kill(pid, signal.SIGTERM)

    beside = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=beside)(Messenger).remote()


class _Worker:
    def whereabouts(self) -> dict[str, Any]:
        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0)) as free:
            port = free.getsockname()[1]
        node = ray.get_runtime_context().get_node_id()
        gpus = ",".join(map(str, ray.get_gpu_ids()))
        # Ray has set the one for this node's kind of GPU.
        variable = next((x for x in _VISIBLE_DEVICES if x in os.environ), _VISIBLE_DEVICES[-1])
        place = {"address": address, "port": port, "node": node, "pid": os.getpid()}
        return place | {"gpus": gpus, "variable": variable}

    def run(self, work: Callable[[], Any], environment: dict[str, str], folder: str) -> Any:
        """The result, or the kind and the words of the error that ended it."""
        os.environ.update(environment)
        with suppress(OSError):
            os.chdir(folder)
        if environment["RANK"] == "0":
            (own := logging.getLogger("paceline")).addHandler(log_handler())
            own.setLevel(logging.INFO)
        try:
            return work()
        except (UserError, RunError, Stopped) as error:
            return Stopped if isinstance(error, Stopped) else type(error), str(error)
