"""This worker's place among all the workers of a job."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from paceline.runtime import compat, cpu
from paceline.runtime.backend import backend_of, gpu_count, local_device
from paceline.spec.errors import RunError, UserError
from paceline.spec.hosts import NEEDS_GPUS, host_name

T = TypeVar("T")

_INTERFACE = "GLOO_SOCKET_IFNAME"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_joins = itertools.count()


@dataclass
class World:
    """All workers call each method together. Values travel on the host, over `control`."""

    device: torch.device
    rank: int = 0
    size: int = 1
    node_size: int = 1
    """Workers on this machine."""
    control: dist.ProcessGroup | None = None
    """A gloo group of all workers, for messages that must not queue behind the training's."""

    def gather(self, value: T) -> list[T]:
        """Every worker's value, on every worker."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def gather_numbers(self, values: Sequence[float]) -> NDArray[np.float64]:
        """A row for each worker, on every worker. It is far cheaper than `gather`."""
        rows = own = torch.tensor([values], dtype=torch.float64)
        if self.size > 1:
            rows = own.new_empty(self.size, len(values))
            compat.all_gather(rows, own, group=self.control)
        return rows.numpy()

    def collect(self, value: T) -> list[T]:
        """Every worker's value on rank 0, and nothing on the others."""
        values = [value] * self.size if self.rank == 0 else None
        if self.size > 1:
            dist.gather_object(value, values, dst=0, group=self.control)
        return values or []

    def deal(self, values: list[T]) -> T:
        """This worker's entry of rank 0's list."""
        own: list[Any] = values[:1] or [None]
        if self.size > 1:
            dist.scatter_object_list(own, values if self.rank == 0 else None, 0, self.control)
        return cast(T, own[0])

    def first(self, compute: Callable[[], T]) -> T:
        """What rank 0 computes, on every worker."""
        values: list[Any] = [compute() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.control)
        return cast(T, values[0])

    def agree(self, action: Callable[[], T]) -> T:
        """Run `action` on every worker. If any meets a worded error, all raise the first."""
        try:
            result = action()
        except (UserError, RunError) as error:
            raise next(filter(None, self.gather(error))) from None
        if theirs := next(filter(None, self.gather(cast(Exception | None, None))), None):
            raise theirs
        return result

    def agree_on_first(self, compute: Callable[[], T]) -> T:
        """What rank 0 computes, or the worded error that it meets, on every worker."""
        result = self.agree(lambda: compute() if self.rank == 0 else None)
        return cast(T, self.first(lambda: result))

    def with_own_group(self) -> "World":
        """The same workers, for another thread to talk to. Its ranks may be far out of step."""
        if self.size == 1:
            return self
        return replace(self, control=dist.new_group(backend="gloo", timeout=timedelta(hours=6)))

    def leave(self) -> None:
        """End the control group's threads, which run for as long as anything refers to it.

        One that has yet to free its last message when Python exits would abort the process.
        """
        if self.control is not None:
            dist.destroy_process_group(self.control)
            self.control = None


def current_world(device: torch.device) -> World:
    """The workers of a process group that someone else has started, without a control group."""
    if not dist.is_initialized():
        return World(device)
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return World(device, dist.get_rank(), dist.get_world_size(), node_size)


def launched_size() -> int | None:
    """The number of workers, if a launcher such as torchrun started this process."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


@contextmanager
def join_world() -> Iterator[World]:
    """Take a device, and join the job that the environment describes, if there is one."""
    size = launched_size() or 1
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = _take_device(int(os.environ.get("LOCAL_RANK", 0)), node_size)
    if size == 1:
        yield World(device)
        return
    with _on_loopback() if node_size == size else nullcontext():
        is_ours = not dist.is_initialized()
        if is_ours:
            _start_process_group(device)
        world = World(device, dist.get_rank(), size, node_size, dist.new_group(backend="gloo"))
        yield world
        world.leave()  # not after an error, when it could wait for peers that never come
        if is_ours:
            dist.destroy_process_group()


@contextmanager
def join_local_world(meeting: Path | None, rank: int, size: int) -> Iterator[World]:
    """Join processes on this machine. They meet through that file, and so on no port."""
    threads, device = torch.get_num_threads(), _take_device(rank, size)
    if size == 1:
        yield World(device)
        return
    with _on_loopback():
        _init(device, dist.FileStore(str(meeting), size), rank, size)
        try:
            yield World(device, rank, size, size, dist.new_group(backend="gloo"))
        finally:
            dist.destroy_process_group()
            torch.set_num_threads(threads)


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Listen on no network, and leave no setting that would keep a later job off it too."""
    if _INTERFACE in os.environ:
        yield
        return
    os.environ[_INTERFACE] = _LOOPBACK
    try:
        yield
    finally:
        del os.environ[_INTERFACE]


def _start_process_group(device: torch.device) -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still has the dead workers' addresses.
    attempt = f"paceline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_joins)}"
    _init(device, dist.PrefixStore(attempt, store), rank, size)


def _init(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    name = backend_of(device).collectives
    bound = device if name == "nccl" else None
    dist.init_process_group(name, store=store, rank=rank, world_size=size, device_id=bound)


def _take_device(local_rank: int, node_size: int) -> torch.device:
    cpu.share_cores(node_size)
    if NEEDS_GPUS in os.environ and not gpu_count():
        raise UserError(f"The job was planned for GPUs, and PyTorch finds none on {host_name()}.")
    require_gpus(max(node_size, local_rank + 1))
    device = local_device(local_rank)
    backend_of(device).make_current()
    return device


def require_gpus(workers: int) -> None:
    if 0 < gpu_count() < workers:
        raise UserError(
            f"{workers} workers need a GPU each, and this machine has {gpu_count()}. "
            "Use fewer, or set CUDA_VISIBLE_DEVICES to nothing to run on the CPU."
        )
