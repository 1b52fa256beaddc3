"""Turn a checkpoint into a model, or start a new run from it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.spec.errors import UserError
from paceline.spec.run.folder import require_empty
from paceline.spec.settings.run_file import FIELDS, PLANNED, override, with_overrides
from paceline.spec.settings.sections import Precision, RunSettings

_THE_PARENTS_OWN = ("output.dir", "output.profile", "output.prometheus", "checkpoint.dir")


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
    step: int | str | None = None,
) -> ExportResult:
    """Write a checkpoint, or a run's or a series' newest valid one, as a Hugging Face folder.

    `merge` folds adapters into their base. `model` names that base if it has moved, or gives the
    config and tokenizer for a checkpoint of your own loop. `step` is a number or "best".
    """
    folder = Path(out).expanduser().resolve()
    require_empty(folder)
    if dtype not in (None, "fp32", "bf16"):
        raise UserError(f"--dtype is fp32 or bf16, and not {dtype!r}.")

    from paceline.checkpoint.finding import with_checkpoint
    from paceline.checkpoint.reader import Checkpoint
    from paceline.checkpoint.stored_model import export_checkpoint

    def write(checkpoint: Checkpoint) -> ExportResult:
        export_checkpoint(checkpoint, folder, model, merge, dtype)
        return ExportResult(checkpoint.name, checkpoint.step, folder)

    return with_checkpoint(os.fspath(source), step, write)


def fork_settings(
    run: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    step: int | str | None = None,
) -> RunSettings:
    """The settings of a new run that continues this one from a step, the "best", or the last.

    `overrides` must give `output.dir`, and may change whatever leaves the tensors' shapes alone.
    """
    from paceline.checkpoint.finding import find_checkpoint
    from paceline.checkpoint.run_state import RunState

    checkpoint = find_checkpoint(os.fspath(run), step)
    if (state := RunState.of(checkpoint)) is None:
        raise UserError(f"{checkpoint.name} is not of a Paceline run, so it cannot be forked.")
    freed = {name: FIELDS[name].default for name in (*_THE_PARENTS_OWN, *PLANNED)}
    settings = override(state.settings, freed | {"checkpoint.fork_from": checkpoint.name})
    return with_overrides(settings, overrides or {})
