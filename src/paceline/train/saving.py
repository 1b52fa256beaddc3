"""Save a run's state when that is due, and bring it back."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

from paceline.checkpoint.chunks import Part
from paceline.checkpoint.finding import with_checkpoint
from paceline.checkpoint.format import moment_name, weight_name
from paceline.checkpoint.reader import Checkpoint
from paceline.checkpoint.run_state import Progress, RunState, attached
from paceline.checkpoint.series import NoneSound, Saved, Series
from paceline.model.pieces import Held
from paceline.parallel.model import ParallelModel
from paceline.planner.save_interval import save_interval_s, time_between_faults_s
from paceline.runtime.backend import backend_of
from paceline.runtime.world import World
from paceline.spec.errors import CheckpointError, UserError
from paceline.spec.run.result import job_time_s
from paceline.train.after_save import AfterSave
from paceline.train.job import Job
from paceline.train.optimizer import Optimizer
from paceline.train.past import would_replace_result

logger = logging.getLogger(__name__)

_ASSUMED_BYTES_PER_S, _ASSUMED_LEAST_S = 1e9, 0.05  # until a save has been timed


class ResultKept(UserError):
    """The run would go on from before its own result, and then replace that."""


class Saver:
    """A run's series of checkpoints. All ranks call each method that saves or loads together."""

    def __init__(self, job: Job, world: World, model: ParallelModel, optimizer: Optimizer) -> None:
        self._job, self._world, self._model, self._optimizer = job, world, model, optimizer
        self._settings = each = job.settings.checkpoint
        place = job.folder.checkpoint_place(job.settings)
        self._series = Series(place, world, each.keep, each.keep_every, each.fast_dir)
        self._series.sweep()
        self._series.is_needed = self._is_needed
        self._after = AfterSave(each.on_save, job.folder) if each.on_save else None
        self._bests: list[int] = []
        """The last is the one to keep, once it has been saved."""
        optimizer.before_step = self._wait_for_snapshot
        self.waited_s = 0.0
        """How long the optimiser has waited for snapshots so far."""
        self.saved_step = 0
        """Of the newest checkpoint that is known to be committed."""
        self.has_read = False
        """Whether any checkpoint, sound or not, has been read into the weights."""
        held = sum(each[0].nbytes * (1 + len(each)) for each in optimizer.moments.values())
        self.write_s = _ASSUMED_LEAST_S + held / _ASSUMED_BYTES_PER_S
        """How long a save takes: as last measured, or else a guess."""
        self._cost_s = self.write_s
        self._last_begun = self._born = time.monotonic()
        events = job.folder.events() if world.rank == 0 else []
        kinds = [event["event"] for event in events]
        # Every earlier set of workers that neither finished nor was asked to stop met a fault.
        starts = sum(event["event"] == "worker_started" and not event["rank"] for event in events)
        self._faults = max(starts - 1 - kinds.count("stopped") - kinds.count("finished"), 0)
        self._earlier_s = job_time_s(events)
        self._result_step = world.first(lambda: job.folder.result_step)

    def restore(self) -> Progress | None:
        """Fill the trained weights and their moments, from a sound checkpoint or the fork's."""
        try:
            progress = self._series.load(self._read, self._note_damage)
        except NoneSound as error:
            self._require_past_result(0)
            if self._world.rank == 0:
                logger.warning("%s The run starts again from its first step.", error)
            for moments in self._optimizer.moments.values():
                for each in moments:
                    each.zero_()
            progress = None
        if progress:
            self._require_past_result(progress.step)
            self.saved_step = progress.step
            self._bests = [progress.best[0]] if progress.best else []
        elif parent := self._settings.fork_from:
            progress = self._world.agree(lambda: with_checkpoint(parent, None, self._read))
            progress = progress.forked(self._job.data.examples_at_fork(progress))
        self._optimizer.steps = progress.optimizer_steps if progress else 0
        self._last_begun = time.monotonic()
        return progress

    def is_due(self, step: int) -> bool:
        """Ranks' clocks differ, so rank 0's answer is the one to go by."""
        every, keep_every = self._settings.every, self._settings.keep_every
        if every == 0:
            return False
        if keep_every and step % keep_every == 0:
            return True
        if every != "auto":
            return step % every == 0
        return not self._series.is_saving and time.monotonic() - self._last_begun >= self.interval_s

    @property
    def is_saving(self) -> bool:
        return self._series.is_saving

    @property
    def interval_s(self) -> float:
        elapsed_s = self._earlier_s + time.monotonic() - self._born
        between_s = time_between_faults_s(self._world.size, self._faults, elapsed_s)
        return save_interval_s(self._cost_s, self.write_s, between_s)

    def save(self, progress: Progress) -> None:
        """In the background. If it fails, that is reported and the run goes on."""
        self._begin(progress, self._settings.snapshot)

    def save_now(self, progress: Progress) -> None:
        """With no step to hide behind, a snapshot would only take memory."""
        self.settle()
        if self._settings.every != 0 and self.saved_step != progress.step:
            self._begin(progress, snapshot=False)
            self.settle()

    def settle(self) -> None:
        """Wait for the save in flight."""
        with suppress(CheckpointError):  # `_note` has reported it
            if saved := self._series.wait():
                self.saved_step = saved.step

    @property
    def steps(self) -> list[int]:
        """Those that the run can go back to, which are none before a result that it has given."""
        return [each for each in self._series.steps if each >= self._result_step]

    def drop_after(self, step: int) -> None:
        self._series.drop_after(step)

    def wait_for_commands(self, tick: Callable[[], None]) -> None:
        """Wait for `checkpoint.on_save`. All ranks do, so that none takes rank 0 for hung."""
        if after := self._after:
            while not self._world.first(after.ends_soon):
                tick()
            self._series.drop_expired()

    def close(self) -> None:
        """Give back the memory of the snapshot and of the fast tier."""
        self.__dict__.pop("_parts", None)
        self._series.drop_snapshot()
        if self._series.fast_tier:
            self._series.fast_tier.clear()

    def _begin(self, progress: Progress, snapshot: bool) -> None:
        start, job = time.perf_counter(), self._job
        self.settle()
        self._last_begun = time.monotonic()
        self._bests += [progress.step] * bool(progress.best and progress.best[0] == progress.step)
        state = RunState(progress=progress, settings=job.settings, digests=job.digests).dump()
        files = attached(job.description) if self._world.rank == 0 else {}
        step = progress.step
        self._series.save(
            step, self._parts, state, files, snapshot, start, partial(self._note, step)
        )

    def _require_past_result(self, step: int) -> None:
        if step < self._result_step:
            raise ResultKept(would_replace_result(self._job.folder))

    def _is_needed(self, step: int) -> bool:
        saved = [each for each in self._bests if each in self._series.steps]
        return step in saved[-1:] or bool(self._after and self._after.needs(step))

    def _wait_for_snapshot(self) -> None:
        self.waited_s += self._series.wait_for_snapshot()

    def _note(self, step: int, saved: Saved | CheckpointError) -> None:
        """This runs on the writer's thread."""
        if self._world.rank:
            return
        if isinstance(saved, CheckpointError):
            logger.warning("Step %d was not saved. %s", step, saved)
            self._job.folder.record_event("checkpoint_failed", step=step, cause=str(saved))
            return
        self._cost_s = saved.stall_s + saved.cpu_s * (backend_of(self._world.device).kind == "cpu")
        self.write_s = saved.write_s
        facts = {"stall_s": saved.stall_s, "write_s": saved.write_s, "place": saved.place}
        if self._settings.every == "auto":
            facts["next_in_s"] = self.interval_s
        self._job.folder.record_event("checkpoint_saved", step=step, **facts)
        if self._after:
            self._after.begin(saved)

    def _note_damage(self, step: int, text: str) -> None:
        logger.warning("%s", text)
        self._job.folder.record_event("checkpoint_damaged", step=step, cause=text)

    def _read(self, checkpoint: Checkpoint) -> Progress:
        state = RunState.of(checkpoint)
        assert state is not None, "the start has checked that these are a run's"
        self.has_read = True
        checkpoint.read(self._find_parts(), self._series.fast_tier)
        return state.progress

    @cached_property
    def _parts(self) -> list[Part]:
        """FSDP may move its shards until the first step, but not after it."""
        return self._find_parts()

    def _find_parts(self) -> list[Part]:
        model, moments = self._model, self._optimizer.moments
        parts = weight_parts(model)
        for number, key in enumerate(("exp_avg", "exp_avg_sq")):
            rows = {parameter: own[number] for parameter, own in moments.items() if own[number:]}
            parts += [
                _part(moment_name(held[0].name, key), held) for held in model.like_weights(rows)
            ]
        return parts


def weight_parts(model: ParallelModel) -> list[Part]:
    return [_part(weight_name(held[0].name), held) for held in model.saved_weights()]


def _part(name: str, held: Held) -> Part:
    piece, values = held
    return Part(name, piece.full_shape, tuple(span.start for span in piece.region), values)
