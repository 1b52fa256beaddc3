"""Turn a checkpoint into a model."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.spec.errors import CheckpointError, UserError
from paceline.spec.run_file import load_settings
from paceline.spec.run_folder import RunFolder, require_empty
from paceline.spec.settings import Precision

if TYPE_CHECKING:
    from paceline.checkpoint.storage import Storage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportResult:
    checkpoint: str
    step: int
    model_dir: Path


def export(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    merge: bool = False,
    dtype: Precision | None = None,
    model: str | None = None,
) -> ExportResult:
    """Write a checkpoint, or the newest sound one of a run or a series, as a Hugging Face folder.

    `merge` folds adapters into their base. `model` names that base if it has moved, or gives the
    config and tokenizer for a checkpoint of your own loop.
    """
    folder = Path(out).expanduser().resolve()
    require_empty(folder)
    if dtype not in (None, "fp32", "bf16"):
        raise UserError(f"--dtype is fp32 or bf16, and not {dtype!r}.")

    from paceline.checkpoint.reader import Checkpoint, Damaged, newest_first
    from paceline.checkpoint.stored_model import export_checkpoint

    storage, step, run = _find(os.fspath(source))
    try:
        steps = [each for each in newest_first(storage) if step in (None, each)]
        for each in steps:
            try:
                checkpoint = Checkpoint(storage, each)
                export_checkpoint(checkpoint, folder, model, merge, dtype)
            except Damaged as damage:
                if each == steps[-1]:
                    raise
                logger.warning("%s The one before it is used.", damage)
                continue
            if run and each > max((step["step"] for step in run.metrics()), default=each):
                logger.warning("%s never reached step %d. Another run saved it.", run.path, each)
            return ExportResult(checkpoint.name, checkpoint.step, folder)
    except CheckpointError as error:
        raise UserError(str(error)) from None
    raise UserError(f"{source} is not a checkpoint, and holds none.")


def _find(source: str) -> tuple["Storage", int | None, RunFolder | None]:
    """The series, and the step or the run if one is named."""
    from paceline.checkpoint.format import MANIFEST
    from paceline.checkpoint.storage import STEP_FOLDER, LoneFolder, is_url, open_storage

    if not is_url(source):
        run = RunFolder(Path(source).expanduser().absolute())
        if run.settings_file.is_file():
            return open_storage(run.checkpoint_place(load_settings(run.settings_file))), None, run
        if (run.path / MANIFEST).is_file():
            return LoneFolder(run.path), None, None
        source = os.path.normpath(run.path)
    series, _, name = source.rstrip("/").rpartition("/")
    if match := STEP_FOLDER.fullmatch(name):
        return open_storage(series), int(match[1]), None
    return open_storage(source), None, None
