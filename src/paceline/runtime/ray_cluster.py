"""Reach a Ray cluster, and run workers on it."""

import json
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from paceline.runtime.process import Host, Worker, WorkerLost
from paceline.spec.cluster.hosts import NEEDS_GPUS
from paceline.spec.errors import UserError

WORKERS_ENV = "PACELINE_WORKERS_ENV"
"""The variable with a JSON object of variables for actors, which do not inherit the driver's."""

_PATIENCE_S = 15


def configure(address: str | None) -> None:
    """Set the variables that Ray reads on import. A cluster for this run stays on loopback."""
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_DEDUP_LOGS", "RAY_COLOR_PREFIX"):
        os.environ.setdefault(name, "0")
    if _resolved(address) == "local" and "ray" not in sys.modules:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        yield
        return
    variables = json.loads(os.environ.get(WORKERS_ENV, "{}"))
    try:
        if (place := urlsplit("//" + _resolved(address).removeprefix("ray://"))).port:
            # Ray itself would keep trying for many minutes.
            socket.create_connection((place.hostname, place.port), _PATIENCE_S).close()
        ray.init(
            _resolved(address),
            include_dashboard=False,
            logging_level="warning",
            runtime_env={"env_vars": variables} if variables else None,
        )
    except (OSError, ValueError) as error:
        raise UserError(f"Ray cannot be reached at {_resolved(address)}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def resources_per_worker(workers: int) -> dict[str, float]:
    """Ray's options for one of this many workers: a GPU if there are any, or else some cores."""
    import ray

    resources = ray.cluster_resources()
    can_wait = NEEDS_GPUS in os.environ  # for a cluster that grows, or gets a lost node back
    if (gpus := resources.get("GPU", 0)) or can_wait:
        if workers > gpus and not can_wait:
            raise UserError(f"The run needs {workers} GPUs, and Ray has {gpus:g}.")
        return {"num_gpus": 1, "num_cpus": 0}
    nodes = [each["Resources"].get("CPU", 0) for each in ray.nodes() if each["Alive"]]
    nodes = [cores for cores in nodes if cores] or [workers]
    cores = min(nodes) / -(-workers // len(nodes))
    return {"num_cpus": int(cores) or int(cores * 100) / 100}


class RayWorker(Worker):
    """A worker that is a Ray actor. Its process is shown as `ray::NAME`."""

    def __init__(self, name: str, **options: Any) -> None:
        import ray

        self._actor = ray.remote(**options)(type(name, (Host,), {})).remote()
        self.calls = deque[Any]()
        """Ray's references to the results that are still to be received."""

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.calls.append(self._actor.call.remote(function, arguments))

    def receive(self, timeout_s: float | None = None) -> Any:
        import ray

        try:
            result = ray.get(self.calls.popleft(), timeout=timeout_s)
        except ray.exceptions.GetTimeoutError:
            raise WorkerLost("hung") from None
        except ray.exceptions.RayActorError:
            raise WorkerLost("died") from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        import ray

        ray.kill(self._actor)


def ready(workers: Iterable[RayWorker], timeout_s: float) -> list[RayWorker]:
    """Wait for one of these workers to have a result. Return it in a list, or [] on timeout."""
    import ray

    busy = {call: each for each in workers for call in [*each.calls][:1]}
    return [busy[call] for call in ray.wait([*busy], timeout=timeout_s)[0]] if busy else []


def _resolved(address: str | None) -> str:
    return address or os.environ.get("RAY_ADDRESS") or "local"
