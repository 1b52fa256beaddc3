"""This worker's rank, and collectives on Python objects among all the workers of a job."""

import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from paceline.runtime import compat
from paceline.runtime.backend import gpu_count
from paceline.runtime.secret import signed, verified
from paceline.spec.errors import RunError, UserError

T = TypeVar("T")

TIMEOUT = timedelta(hours=6)
"""The timeout of every process group. Heartbeats detect hangs, and a start may be slow."""


@dataclass
class World:
    """Every method is a collective. Values are pickled, and travel on the host over `control`."""

    device: torch.device
    rank: int = 0
    size: int = 1
    node_size: int = 1
    """Workers on this machine."""
    control: dist.ProcessGroup | None = None
    """A gloo group of all workers, for messages that must not queue behind the training's."""
    secret: str = field(default="", repr=False)
    """The key that each value is signed with."""

    def gather(self, value: T) -> list[T]:
        """All-gather a value."""
        if self.size == 1:
            return [value]
        own, sizes = self._padded(value)
        rows = own.new_empty(self.size, len(own))
        compat.all_gather(rows, own[None], group=self.control)
        return [*map(self._decoded, rows, sizes)]

    def gather_numbers(self, values: Sequence[float]) -> NDArray[np.float64]:
        """All-gather numbers to (workers, values). It is far cheaper than `gather`."""
        rows = own = torch.tensor([values], dtype=torch.float64)
        if self.size > 1:
            rows = own.new_empty(self.size, len(values))
            compat.all_gather(rows, own, group=self.control)
        return rows.numpy()

    def collect(self, value: T) -> list[T]:
        """Gather a value to rank 0. The other ranks get an empty list."""
        if self.size == 1:
            return [value]
        own, sizes = self._padded(value)
        rows = [torch.empty_like(own) for _ in sizes] if self.rank == 0 else None
        dist.gather(own, rows, dst=0, group=self.control)
        return [*map(self._decoded, rows or (), sizes)]

    def scatter(self, values: list[T]) -> T:
        """This worker's entry of rank 0's list."""
        if self.size == 1:
            return values[0]
        messages = [*map(self._encoded, values)] if self.rank == 0 else None
        sizes = torch.tensor([*map(len, messages)] if messages else [0] * self.size)
        dist.broadcast(sizes, 0, self.control)
        own = torch.empty(int(sizes.max()), dtype=torch.uint8)
        rows = messages and [pad(each, (0, len(own) - len(each))) for each in messages]
        dist.scatter(own, rows, 0, self.control)
        return cast(T, self._decoded(own, int(sizes[self.rank])))

    def first(self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0, and broadcast its result."""
        value = compute() if self.rank == 0 else None
        if self.size > 1:
            message = self._encoded(value)
            dist.broadcast(size := torch.tensor([len(message)]), 0, self.control)
            message = message.new_empty(int(size)) if self.rank else message
            dist.broadcast(message, 0, self.control)
            value = self._decoded(message, len(message))
        return cast(T, value)

    def agree(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If any raises a `UserError` or `RunError`, all do."""
        try:
            result = action()
        except (UserError, RunError) as error:
            raise next(filter(None, self.gather(error))) from None
        if theirs := next(filter(None, self.gather(cast(Exception | None, None))), None):
            raise theirs
        return result

    def agree_on_first(self, compute: Callable[[], T]) -> T:
        """Like `first`, but a `UserError` or `RunError` on rank 0 is raised on every rank."""
        result = self.agree(lambda: compute() if self.rank == 0 else None)
        return cast(T, self.first(lambda: result))

    def with_own_group(self) -> "World":
        """A copy with its own control group, for a background thread's collectives."""
        if self.size == 1:
            return self
        return replace(self, control=dist.new_group(backend="gloo", timeout=TIMEOUT))

    def leave(self) -> None:
        """End the control group's threads, which run for as long as anything refers to it.

        One that has yet to free its last message when Python exits would abort the process.
        """
        if self.control is not None:
            dist.destroy_process_group(self.control)
            self.control = None

    def _padded(self, value: Any) -> tuple[Tensor, list[int]]:
        """The encoded value, padded to the longest on any rank, and each rank's true length."""
        own = self._encoded(value)
        sizes = self.gather_numbers([len(own)])[:, 0].astype(int).tolist()
        return pad(own, (0, max(sizes) - len(own))), sizes

    def _encoded(self, value: Any) -> Tensor:
        message = bytearray(signed(self.secret, pickle.dumps(value)))
        return torch.frombuffer(message, dtype=torch.uint8)

    def _decoded(self, message: Tensor, size: int) -> Any:
        return pickle.loads(verified(self.secret, message[:size].numpy().tobytes()))


def current_world(device: torch.device) -> World:
    """The workers of a process group that someone else has started, without a control group."""
    if not dist.is_initialized():
        return World(device)
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return World(device, dist.get_rank(), dist.get_world_size(), node_size)


def launched_size() -> int | None:
    """The number of workers, if a launcher such as torchrun started this process."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def require_gpus(workers: int) -> None:
    if 0 < gpu_count() < workers:
        raise UserError(
            f"{workers} workers need a GPU each, and this machine has {gpu_count()}. "
            "Use fewer, or set CUDA_VISIBLE_DEVICES to nothing to run on the CPU."
        )
