"""Take a device, and join the other workers of a job."""

import errno
import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paceline.runtime import cpu, network, secret
from paceline.runtime.backend import backend_of, gpu_count, local_device
from paceline.runtime.world import TIMEOUT, World, launched_size, require_gpus
from paceline.spec.cluster.hosts import NEEDS_GPUS, host_name
from paceline.spec.errors import UserError

_SLURM_BINDING = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
_joins = itertools.count()


@contextmanager
def join_world(has_outside_peers: bool = False) -> Iterator[World]:
    """Join the job that the environment describes, if there is one.

    Workers on one machine stay on loopback, unless they will join others in a `side_group`.
    """
    size = launched_size() or 1
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = _take_device(int(os.environ.get("LOCAL_RANK", 0)), node_size)
    if size == 1:
        yield World(device)
        return
    is_local = node_size == size
    stays_here = is_local and not has_outside_peers
    master = os.environ.get("MASTER_ADDR")
    interface = network.ON_LOOPBACK if stays_here else _interface_variables(master)
    with _environment(interface):
        is_ours = not dist.is_initialized()
        if is_ours:
            _start_process_group(device, is_local)
        key = os.environ.get(secret.VARIABLE, "")
        world = World(device, dist.get_rank(), size, node_size, _control_group(), key)
        yield world
        world.leave()  # not after an error, when it could wait for peers that never come
        if is_ours:
            dist.destroy_process_group()


@contextmanager
def join_local_world(meeting: Path | None, rank: int, size: int) -> Iterator[World]:
    """Join processes on this machine through the FileStore `meeting`, which needs no port."""
    threads, device = torch.get_num_threads(), _take_device(rank, size)
    if size == 1:
        yield World(device)
        return
    with _environment(network.ON_LOOPBACK):
        _init(device, dist.FileStore(str(meeting), size), rank, size)
        try:
            yield World(device, rank, size, size, _control_group())
        finally:
            dist.destroy_process_group()
            torch.set_num_threads(threads)


def side_group(
    store: dist.Store, address: str, rank: int, size: int, device: torch.device, timeout: timedelta
) -> Any:
    """A process group apart from the world's, whose `store` is at `address`."""
    with _environment(_interface_variables(address)):
        if backend_of(device).collectives == "gloo":
            return dist.ProcessGroupGloo(store, rank, size, timeout)
        group = dist.ProcessGroupNCCL(store, rank, size, timeout)  # type: ignore[arg-type]
        group.eager_connect_single_device(device)  # while the interface is set
        return group


def _control_group() -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=TIMEOUT)
    return group


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables temporarily, so that they do not affect a later job."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _interface_variables(host: str | None) -> dict[str, str]:
    """The variables for the interface by which `host` is reached, unless the user has set them."""
    with suppress(OSError):
        own = network.own_address_towards(network.address_of(host or network.LOOPBACK))
        return {name: x for name, x in network.interface_of(own).items() if name not in os.environ}
    return {}


def _start_process_group(device: torch.device, is_local: bool) -> None:
    moved, server = {}, None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # or else torchrun hosts the store
        address = network.LOOPBACK if is_local else network.address_of(os.environ["MASTER_ADDR"])
        moved = {"MASTER_ADDR": address}
        server = _server_at(address) if os.environ["RANK"] == "0" else None
    with _environment(moved):
        store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    del server  # PyTorch's store has taken it over
    # torchrun's store outlives a restart, and still has the dead workers' addresses.
    attempt = f"paceline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_joins)}"
    _init(device, dist.PrefixStore(attempt, store), rank, size)


def _server_at(address: str) -> dist.Store | None:
    """Host the TCPStore. None if the port is taken, as by this process's own earlier store."""
    try:
        return network.host_store(address, int(os.environ["MASTER_PORT"]), TIMEOUT, True)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise UserError(f"Rank 0 cannot listen at {address}: {error.strerror}.") from None


def _init(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    name = backend_of(device).collectives
    bound = device if name == "nccl" else None
    dist.init_process_group(
        name, store=store, rank=rank, world_size=size, device_id=bound, timeout=TIMEOUT
    )


def _take_device(local_rank: int, node_size: int) -> torch.device:
    cpu.share_cores(node_size)
    if NEEDS_GPUS in os.environ and not gpu_count():
        raise UserError(f"The job was planned for GPUs, and PyTorch finds none on {host_name()}.")
    # A task that Slurm has bound sees only its own GPUs. Under --gpu-bind=none it sees all.
    is_task = os.environ.get("SLURM_STEP_NUM_TASKS") == str(launched_size())
    if is_task and 0 < gpu_count() < node_size and any(map(os.environ.get, _SLURM_BINDING)):
        local_rank = 0
    else:
        require_gpus(max(node_size, local_rank + 1))
    device = local_device(local_rank)
    backend_of(device).make_current()
    return device
