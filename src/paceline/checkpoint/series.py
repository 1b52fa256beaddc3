"""A series of checkpoints: save asynchronously, prune, and load the newest that is valid."""

import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from paceline.checkpoint import format
from paceline.checkpoint.chunks import LocalShard
from paceline.checkpoint.fast_tier import FastTier
from paceline.checkpoint.reader import Checkpoint, Damaged, newest_first
from paceline.checkpoint.storage import open_storage, wrap_errors
from paceline.checkpoint.writer import Snapshot, Writer
from paceline.runtime import compat
from paceline.runtime.backend import backend_of
from paceline.runtime.world import World
from paceline.spec.errors import CheckpointError, UserError

T = TypeVar("T")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saved:
    """A committed checkpoint. Each time is the longest on any rank."""

    step: int
    place: str
    """The checkpoint's folder or URL."""
    stall_s: float
    """How long training was blocked: in `save`, and waiting for the snapshot."""
    write_s: float
    """The time from the call to the commit."""
    cpu_s: float
    """The processor time that the background thread took."""


class AllDamaged(CheckpointError):
    """Every checkpoint was damaged, and trying to load them has overwritten the tensors."""


def expired(steps: Sequence[int], keep: int, keep_every: int | None) -> list[int]:
    return [step for step in sorted(steps)[:-keep] if not keep_every or step % keep_every]


class Series:
    """Every method is a collective, except `wait_for_snapshot`."""

    def __init__(
        self,
        place: str | os.PathLike[str],
        world: World,
        keep: int = 2,
        keep_every: int | None = None,
        fast_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._storage, self._keep, self._keep_every = open_storage(place), keep, keep_every
        self.fast_tier = FastTier(fast_dir, self._storage.place) if fast_dir else None
        # Saves run beside the training's collectives, so they need a group of their own.
        self.world = world.with_own_group()
        self._writer = Writer(self._storage, self.fast_tier, self.world)
        self._stream = backend_of(world.device).side_stream()
        self._snapshot: Snapshot | None = None
        self._save: _Save | None = None
        self._is_swept = False
        self.is_needed: Callable[[int], bool] = lambda step: False
        """Whether an expired step must be kept for now. It is called on the writer's thread."""
        self.world.agree_on_first(self._prepare)
        self._steps = self.world.agree_on_first(lambda: newest_first(self._storage))

    def load(
        self,
        read: Callable[[Checkpoint], T],
        on_damage: Callable[[int, str], None] = lambda step, text: logger.warning("%s", text),
    ) -> T | None:
        """Call `read` on the newest checkpoint, falling back to older ones if it is damaged."""
        self.wait()
        self._steps = self.world.agree_on_first(lambda: newest_first(self._storage))
        world, storage, had_any = self.world, self._storage, bool(self._steps)
        while self._steps:
            try:
                checkpoint = world.agree_on_first(lambda: Checkpoint(storage, self._steps[0]))
                return world.agree(lambda: read(checkpoint))  # noqa: B023
            except Damaged as damage:
                if world.rank == 0:
                    on_damage(self._steps[0], f"{damage} It is set aside.")
                    with wrap_errors(f"{storage.name(self._steps[0])} cannot be set aside"):
                        storage.set_aside(self._steps[0])
                del self._steps[0]
        if had_any:
            raise AllDamaged(f"Every checkpoint in {storage.place} was damaged.")
        return None

    def save(
        self,
        step: int,
        parts: Sequence[LocalShard],
        state: dict[str, Any],
        files: Mapping[str, bytes] | None = None,
        snapshot: bool = True,
        since: float | None = None,
        on_end: Callable[[Saved | CheckpointError], None] = lambda outcome: None,
    ) -> Future[Saved]:
        """Start to save. The parts must not change until `wait_for_snapshot` returns.

        `state` and `files` are rank 0's. Without `snapshot`, or without the memory for one, the
        parts themselves are written. The stall counts from `since`, on `time.perf_counter`.
        `on_end` runs on the writer's thread, before `wait` returns.
        """
        save = _Save(step, parts, since or time.perf_counter(), on_end)
        self.wait()
        if step <= (newest := max(self._steps, default=-1)):
            raise UserError(
                f"Step {step} is not past step {newest}, which {self._storage.place} holds. "
                "Load that first, or save somewhere else."
            )
        self.sweep()
        files = {**(files or {}), format.STATE: format.dump_state(state)}
        self._stream.wait_for_current()
        self._save, save.stall_s = save, time.perf_counter() - save.start
        # A daemon, so that a process that has failed does not wait at its exit for dead peers.
        self._thread = threading.Thread(target=self._run, args=(save, files, snapshot), daemon=True)
        self._thread.start()
        return save.outcome

    def wait_for_snapshot(self) -> float:
        """Wait until the parts may change, and return the seconds that this took."""
        return self._save.wait_for_release() if self._save else 0.0

    def wait(self) -> Saved | None:
        """Wait for the last save. If it failed on any rank, this raises on all, once."""
        save, self._save = self._save, None
        if save is None:
            return None
        save.wait_for_release()
        self._thread.join()
        return save.outcome.result()

    def sweep(self) -> None:
        """Remove unfinished checkpoints, once. A reader must not, as a writer may be running."""
        if not self._is_swept:
            self.world.agree_on_first(self._sweep)
        self._is_swept = True

    @property
    def steps(self) -> list[int]:
        """The committed steps, as rank 0 sees them."""
        return [*self._steps]

    def drop_after(self, step: int) -> None:
        self.wait()

        def drop() -> None:
            for each in self.steps:
                if each > step:
                    self._remove(each)

        self.world.agree(drop)

    def drop_snapshot(self) -> None:
        self.wait()
        self._snapshot = None

    @property
    def is_saving(self) -> bool:
        return self._save is not None and not self._save.outcome.done()

    def _prepare(self) -> None:
        with wrap_errors(f"Checkpoints cannot be written to {self._storage.place}", UserError):
            self._storage.prepare()

    def _sweep(self) -> None:
        with wrap_errors(f"{self._storage.place} cannot be cleared of unfinished checkpoints"):
            self._storage.sweep()

    def _run(self, save: "_Save", files: Mapping[str, bytes], snapshot: bool) -> None:
        try:
            try:
                with self._stream.in_use():
                    saved = self._write(save, files, snapshot)
            except CheckpointError as error:
                self._writer.discard(save.step)
                save.on_end(failure := CheckpointError(f"{error} Earlier checkpoints are whole."))
                raise failure from None
            finally:
                save.release()
            save.on_end(saved)
            save.outcome.set_result(saved)
        except BaseException as error:
            save.outcome.set_exception(error)

    def _write(self, save: "_Save", files: Mapping[str, bytes], snapshot: bool) -> Saved:
        world, writer, step = self.world, self._writer, save.step
        chunks = dict(each for part in save.parts for each in part.chunks())
        if writer.plan(list(chunks)):
            self._snapshot = None
        tensors = [chunks[record.chunk] for record in writer.records]
        checksums = world.agree(lambda: self._write_own(save, tensors, snapshot))
        writer.commit(step, checksums, files)
        self._steps.insert(0, step)
        times = (save.stall_s, time.perf_counter() - save.start, time.thread_time())
        self._prune(step)
        longest = map(max, zip(*world.gather(times), strict=True))
        return Saved(step, self._storage.name(step), *longest)

    def _write_own(self, save: "_Save", tensors: list[Tensor], snapshot: bool) -> list[str]:
        with wrap_errors(f"Rank {self.world.rank} could not take a snapshot"):
            if snapshot and not self._snapshot and Snapshot.has_room(tensors, self.world.node_size):
                self._snapshot = Snapshot(tensors)
            if snapshot and self._snapshot:
                tensors = self._snapshot.take(tensors)
                save.release_unchanged()
        checksums = self._writer.write(save.step, tensors)
        save.release_unchanged()
        return checksums

    def _prune(self, newest: int) -> None:
        if self.fast_tier:
            self.fast_tier.keep_only(newest)
        self.drop_expired()

    def drop_expired(self) -> None:
        for step in expired(self._steps, self._keep, self._keep_every):
            try:
                if not self.is_needed(step):
                    self._remove(step)
            except CheckpointError as error:
                logger.warning("%s", error)

    def _remove(self, step: int) -> None:
        self._steps.remove(step)
        if self.world.rank == 0:
            with wrap_errors(f"{self._storage.name(step)} could not be removed"):
                self._storage.remove(step)


@dataclass
class _Save:
    """A save in flight. It is released once it no longer reads the live tensors."""

    step: int
    parts: Sequence[LocalShard]
    start: float
    on_end: Callable[[Saved | CheckpointError], None]
    stall_s: float = 0.0
    outcome: Future[Saved] = dataclasses.field(default_factory=Future)

    def __post_init__(self) -> None:
        self._versions = [compat.version(part.values) for part in self.parts]
        self._released = threading.Event()
        self._waiting_since: float | None = None

    def wait_for_release(self) -> float:
        start = self._waiting_since = time.perf_counter()
        self._released.wait()
        return time.perf_counter() - start

    def release(self) -> None:
        if not self._released.is_set():
            now = time.perf_counter()
            self.stall_s += now - (self._waiting_since or now)
            self._released.set()

    def release_unchanged(self) -> None:
        if self._released.is_set():
            return
        for part, version in zip(self.parts, self._versions, strict=True):
            if compat.version(part.values) != version:
                raise CheckpointError(
                    f"{part.name} changed while step {self.step} was being saved. "
                    "Call wait_for_snapshot() before changing it."
                )
        self.release()
