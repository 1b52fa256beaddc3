"""Reach a Ray cluster, and share it out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from paceline.spec.errors import UserError


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Without an address, Ray finds a cluster or else starts one on this machine."""
    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, include_dashboard=False, logging_level="warning")
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Ray cannot be reached at {address or 'its address'}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def share_of_each(workers: int) -> dict[str, float]:
    """Ray's options for one of so many workers: a GPU if there are any, or else some cores."""
    resources = ray.cluster_resources()
    if gpus := resources.get("GPU", 0):
        if workers > gpus:
            raise UserError(f"The run needs {workers} GPUs, and Ray has {gpus:g}.")
        return {"num_gpus": 1, "num_cpus": 0}
    nodes = [each["Resources"].get("CPU", 0) for each in ray.nodes() if each["Alive"]]
    nodes = [cores for cores in nodes if cores] or [0]
    cores = min(nodes) / -(-workers // len(nodes))
    return {"num_cpus": int(cores) or int(cores * 100) / 100}
