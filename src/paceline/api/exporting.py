"""Turn a checkpoint into a model."""

import os
from dataclasses import dataclass
from pathlib import Path

from paceline.spec.errors import UserError
from paceline.spec.run.folder import require_empty
from paceline.spec.settings.sections import Precision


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
