"""The state that an earlier job left of this run, or of the run that it is forked from."""

import sys
from dataclasses import dataclass
from pathlib import Path

from paceline.checkpoint.finding import find_checkpoint
from paceline.checkpoint.owner import require_own
from paceline.checkpoint.reader import Checkpoint, Damaged, newest_first
from paceline.checkpoint.run_state import Progress, RunState, model_config
from paceline.checkpoint.storage import open_storage, place_name
from paceline.spec.errors import CheckpointError, UserError
from paceline.spec.families import read_spec
from paceline.spec.model.model import ModelSpec
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.run_file import load_settings
from paceline.spec.settings.sections import RunSettings


@dataclass(frozen=True)
class Past:
    settings: RunSettings
    """The settings as last resolved, including the plan that was followed."""
    device: str | None
    """The name of the device that the plan was for."""
    trained_with: RunSettings | None
    """The settings of the steps that have been trained so far, if there are any."""
    digests: dict[str, str]
    spec: ModelSpec | None
    """The spec of the checkpoint's model, if there is one."""
    is_finished: bool
    step: int = 0
    """The checkpoint's step, or `sys.maxsize` if the run finished after its last checkpoint."""
    progress: Progress | None = None
    """The checkpoint's progress, if the run resumes from it."""
    is_own: bool = True
    """False if a new `checkpoint.dir` has brought in the checkpoint of another run."""


def find_past(folder: RunFolder, settings: RunSettings, takes_over: bool = False) -> Past | None:
    """Read the run's past, trusting its checkpoint over `run.toml`, which may have been edited."""
    last = load_settings(folder.settings_file) if folder.holds_run else None
    place = folder.checkpoint_place(settings)
    _require_model_dir_free(folder, settings)
    checkpoint = _newest(place)
    state = checkpoint and RunState.of(checkpoint)
    if settings.checkpoint.dir:
        # One that was copied here from elsewhere says nothing of whose place this is.
        is_native = state and state.was_saved_in(place) and not _saved(folder)
        saved_by = state.settings.output.dir if state and is_native else None
        require_own(open_storage(place), folder, saved_by, takes_over)
    before = folder.checkpoint_place(last or settings)
    if checkpoint is None and last and _has_moved(before, place) and _saved(folder):
        raise UserError(
            f"This run's checkpoints are in {before}, and {place} has none. "
            "Move them there, or set checkpoint.dir as it was."
        )
    plan, is_finished = folder.plan() if last else {}, folder.is_finished
    device = plan.get("cluster", {}).get("device", {}).get("name")
    if checkpoint is None:
        if last is None:
            return None
        trained_with = last if folder.metrics() or is_finished else None
        return Past(last, device, trained_with, plan["digests"], None, is_finished)
    if not state:
        raise UserError(f"{checkpoint.name} is not of a Paceline run. Set another checkpoint.dir.")
    spec = _spec_of(checkpoint, state)
    if is_finished and last and checkpoint.step < folder.events("finished")[-1]["step"]:
        return Past(last, device, last, plan["digests"], spec, True, sys.maxsize)
    return Past(
        last or state.settings,
        device,
        state.settings,
        state.digests,
        spec,
        is_finished,
        checkpoint.step,
        state.progress,
        is_own=_is_own(state, folder, before, place),
    )


def find_parent(name: str) -> Past:
    """The run that a new one is forked from."""
    checkpoint = find_checkpoint(name)
    if (state := RunState.of(checkpoint)) is None:
        raise UserError(f"{checkpoint.name} is not of a Paceline run, so it cannot be forked.")
    stored = (state.settings, state.digests, _spec_of(checkpoint, state))
    return Past(state.settings, None, *stored, False, checkpoint.step, state.progress)


def _spec_of(checkpoint: Checkpoint, state: RunState) -> ModelSpec:
    return read_spec(model_config(checkpoint), state.settings.model.implementation)


def _require_model_dir_free(folder: RunFolder, settings: RunSettings) -> None:
    """Refuse a run whose result would overwrite its inputs, or a folder that is not its own."""
    model_dir = folder.model_dir.resolve()
    models = settings.model.name, settings.lora.adapter
    for name in (*models, *settings.data.patterns, settings.checkpoint.dir):
        path = Path(name or "/").expanduser().resolve()
        is_model_run = name in models and path == model_dir.parent
        if path.is_relative_to(model_dir) or is_model_run:
            raise UserError(f"The run's result would replace {name}. Choose another --out.")
    if model_dir.exists() and not folder.events("worker_started"):
        raise UserError(f"{folder.model_dir} is not this run's result. Choose another --out.")


def _newest(place: str) -> Checkpoint | None:
    """The newest readable checkpoint. Damaged ones are skipped here, and reported on loading."""
    storage = open_storage(place)
    try:
        for step in newest_first(storage):
            try:
                return Checkpoint(storage, step)
            except Damaged:
                continue
    except CheckpointError as error:
        raise UserError(str(error)) from None
    return None


def _is_own(state: RunState, folder: RunFolder, before: str, now: str) -> bool:
    """Whether the checkpoint is this run's, even if the folder has been copied or moved."""
    is_same_folder = state.settings.output.dir == str(folder.path)
    return is_same_folder or state.was_saved_in(before) or not _has_moved(before, now)


def _has_moved(before: str, now: str) -> bool:
    return place_name(before) != place_name(now)


def _saved(folder: RunFolder) -> bool:
    return bool(folder.events("checkpoint_saved"))
