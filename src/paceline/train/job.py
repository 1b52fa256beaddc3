"""Check a run's inputs and settle its defaults, before anything is written or any worker starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from paceline.data.hub import HubDataset
from paceline.data.run_data import RunData
from paceline.model.decoder import Decoder
from paceline.model.pieces import stacks
from paceline.model.weight_files import WeightFiles
from paceline.runtime.devices import fastest_precision
from paceline.runtime.world import default_device
from paceline.spec.errors import UserError, require_extra
from paceline.spec.run_file import override
from paceline.spec.run_folder import RunFolder
from paceline.spec.settings import LoraSettings, RunSettings
from paceline.spec.source import ModelSource, locate_model

_MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}

# The usual rate for a model 4096 wide, and the most that a narrow one gets. In between the rate
# goes as 1 / width, since Adam moves a layer's output in proportion to its number of inputs.
_RATES = {"scratch": (3e-4, 3e-3), "full": (2e-5, 2e-4), "lora": (2e-4, 1e-3)}


@dataclass(frozen=True)
class Job:
    settings: RunSettings
    """With a value for everything that has a default."""
    source: ModelSource
    data: RunData
    weights: WeightFiles | None
    """None when training from scratch."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.settings.output.dir))


def prepare_job(settings: RunSettings, workers: int) -> Job:
    """Preparing a job's own settings again gives the same job."""
    _check(settings)
    from_scratch = settings.model.from_scratch
    source = locate_model(settings.model.name, settings.model.revision, weights=not from_scratch)
    weights = None if from_scratch else WeightFiles(source)
    if weights:
        whole = Decoder(source.architecture, torch.float32, LoraSettings())
        weights.require_exactly(piece for _, pieces in stacks(whole) for piece in pieces)
    data = RunData(settings, source)
    return Job(
        override(settings, _resolved(settings, source, data, workers)), source, data, weights
    )


def _check(settings: RunSettings) -> None:
    lora = settings.lora
    if lora.rank and settings.model.from_scratch:
        raise UserError("--lora-rank would freeze the random weights of --from-scratch. Drop one.")
    if not lora.rank and lora != LoraSettings():
        raise UserError("The lora settings have no effect without --lora-rank.")
    if settings.training.eval_every and not (settings.data.eval or settings.data.holdout):
        raise UserError("training.eval_every needs --eval-data or data.holdout.")
    if settings.output.tensorboard:
        require_extra("tensorboard", "output.tensorboard")
    if settings.output.wandb_project:
        require_extra("wandb", "output.wandb_project")


def _resolved(
    settings: RunSettings, source: ModelSource, data: RunData, workers: int
) -> dict[str, Any]:
    training, optimizer, lora = settings.training, settings.optimizer, settings.lora
    device = default_device()
    precision = fastest_precision(device) if training.precision == "auto" else training.precision
    way = "scratch" if settings.model.from_scratch else "lora" if lora.rank else "full"
    usual, most = _RATES[way]
    lr = float(f"{min(usual * 4096 / source.architecture.hidden_size, most):.2g}")
    warmup = min(-(-data.order.steps // 20), 2000)
    return {
        "model.name": source.name,
        "model.revision": source.revision,
        "data.train": [_absolute(each) for each in settings.data.train],
        "data.eval": [_absolute(each) for each in settings.data.eval],
        "data.seq_len": data.seq_len,
        "training.epochs": training.epochs or (None if training.steps else 1),
        "training.precision": precision,
        "training.micro_batch_tokens": training.micro_batch_tokens
        or _MICRO_BATCH_TOKENS[device.type],
        "optimizer.lr": lr if optimizer.lr is None else optimizer.lr,
        "optimizer.warmup_steps": warmup
        if optimizer.warmup_steps is None
        else optimizer.warmup_steps,
        "lora.alpha": lora.scale * lora.rank or None,
        "parallel.devices": workers,
        "output.dir": str(Path(settings.output.dir).expanduser().absolute()),
        "output.dtype": precision if settings.output.dtype == "auto" else settings.output.dtype,
    }


def _absolute(pattern: str) -> str:
    return (
        pattern if HubDataset.is_named_by(pattern) else str(Path(pattern).expanduser().absolute())
    )
