"""Reach a Ray cluster, and share it out."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from paceline.spec.errors import UserError


def configure(address: str | None) -> None:
    """Ray reads these as it is imported. One that is started for this run stays on loopback."""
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
    try:
        ray.init(_resolved(address), include_dashboard=False, logging_level="warning")
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Ray cannot be reached at {_resolved(address)}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def share_of_each(workers: int) -> dict[str, float]:
    """Ray's options for one of so many workers: a GPU if there are any, or else some cores."""
    import ray

    resources = ray.cluster_resources()
    if gpus := resources.get("GPU", 0):
        if workers > gpus:
            raise UserError(f"The run needs {workers} GPUs, and Ray has {gpus:g}.")
        return {"num_gpus": 1, "num_cpus": 0}
    nodes = [each["Resources"].get("CPU", 0) for each in ray.nodes() if each["Alive"]]
    nodes = [cores for cores in nodes if cores] or [0]
    cores = min(nodes) / -(-workers // len(nodes))
    return {"num_cpus": int(cores) or int(cores * 100) / 100}


def _resolved(address: str | None) -> str:
    return address or os.environ.get("RAY_ADDRESS") or "local"
