"""Find the checkpoint that a user means by a run, a series or a folder, and a step."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from paceline.checkpoint.reader import Checkpoint, Damaged, newest_first
from paceline.checkpoint.run_state import RunState
from paceline.checkpoint.storage import STEP_FOLDER, LoneFolder, Storage, is_url, open_storage
from paceline.spec.errors import CheckpointError, UserError
from paceline.spec.run.folder import MANIFEST, RunFolder
from paceline.spec.settings.run_file import load_settings
from paceline.spec.units import runs_of

T = TypeVar("T")

logger = logging.getLogger(__name__)


class NoCheckpoint(UserError):
    pass


def find_checkpoint(source: str, step: int | str | None = None) -> Checkpoint:
    return with_checkpoint(source, step, lambda checkpoint: checkpoint)


def with_checkpoint(source: str, step: int | str | None, use: Callable[[Checkpoint], T]) -> T:
    """Call `use` on a checkpoint. `step` may be "best"; by default the newest undamaged one."""
    storage, named, run = _series(source)
    try:
        if not (steps := [each for each in newest_first(storage) if named in (None, each)]):
            result = f" Its result is {Path(source, 'model')}." if run and run.is_finished else ""
            raise NoCheckpoint(f"{source} is not a checkpoint, and holds none.{result}")
        if step is not None:
            steps = [_chosen(storage, steps, step, source)]
        for each in steps[:-1]:
            try:
                return _used(storage, each, run, use)
            except Damaged as damage:
                logger.warning("%s The one before it is used.", damage)
        return _used(storage, steps[-1], run, use)
    except CheckpointError as error:
        raise UserError(str(error)) from None


def _used(storage: Storage, step: int, run: RunFolder | None, use: Callable[[Checkpoint], T]) -> T:
    checkpoint = Checkpoint(storage, step)
    is_shared = run and storage.place != str(run.path / "checkpoints")
    state = RunState.of(checkpoint) if is_shared else None
    if run and state and state.was_saved_in(storage.place):
        saver, saved = Path(state.settings.output.dir), run.events("checkpoint_saved")
        if saver.resolve() != run.path.resolve() and all(x["step"] != step for x in saved):
            raise UserError(
                f"{checkpoint.name} was saved by the run in {saver}, and not by that in "
                f"{run.path}. To use it all the same, give that checkpoint's own name."
            )
    return use(checkpoint)


def _chosen(storage: Storage, steps: list[int], step: int | str, source: str) -> int:
    if step == "best":
        state = RunState.of(Checkpoint(storage, steps[0]))
        if state is None or state.progress.best is None:
            raise UserError(f"{source} has no best step. checkpoint.keep_best makes a run keep it.")
        step = state.progress.best[0]
    if not str(step).isdecimal() or int(step) not in steps:
        raise UserError(f"{source} has no checkpoint of step {step}. It has {runs_of(steps)}.")
    return int(step)


def _series(source: str) -> tuple[Storage, int | None, RunFolder | None]:
    """The storage that `source` leads to, with the step or the run if it names one."""
    if not is_url(source):
        run = RunFolder.at(source)
        if run.settings_file.is_file():
            return open_storage(run.checkpoint_place(load_settings(run.settings_file))), None, run
        if (run.path / MANIFEST).is_file() and not STEP_FOLDER.fullmatch(run.path.name):
            return LoneFolder(run.path), None, None
        source = os.path.normpath(run.path)
    series, _, name = source.rstrip("/").rpartition("/")
    if match := STEP_FOLDER.fullmatch(name):
        return open_storage(series), int(match[1]), None
    return open_storage(source), None, None
