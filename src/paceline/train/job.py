"""Check a run's inputs and settle its defaults, before anything is written or any worker starts."""

import glob
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from paceline.data.hub import HubDataset
from paceline.data.run_data import RunData
from paceline.model.decoder import Decoder
from paceline.model.pieces import stacks
from paceline.model.weight_files import WeightFiles
from paceline.planner.flops import FlopCounter
from paceline.planner.layouts import choose_layout
from paceline.planner.stages import cut_stages
from paceline.runtime.devices import fastest_precision
from paceline.runtime.world import default_device
from paceline.spec.consistency import require_consistent
from paceline.spec.layout import Layout
from paceline.spec.run_file import override
from paceline.spec.run_folder import RunFolder
from paceline.spec.settings import LoraSettings, RunSettings
from paceline.spec.source import ModelSource, locate_model

# A CPU is fastest on few tokens, unless every micro-batch has to gather the weights.
_MICRO_BATCH_TOKENS = {"cpu": 512, "cpu, sharded": 2048, "cuda": 4096}
_MICRO_BATCHES_FOR_EACH_STAGE = 4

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

    @property
    def layout(self) -> Layout:
        return Layout.parse(self.settings.parallel.layout)

    @property
    def stages(self) -> list[range]:
        """The layers of each pipeline stage, cut for the data's mean example."""
        flops, corpus = FlopCounter(self.source.architecture, self.settings.lora), self.data.train
        head = flops.per_target * corpus.targets // len(corpus)
        count = self.layout.pp * self.settings.parallel.chunks
        return cut_stages(flops.by_layer(corpus.tokens // len(corpus)), head, count)


def prepare_job(settings: RunSettings, workers: int) -> Job:
    """Preparing a job's own settings again gives the same job."""
    from_scratch = settings.model.from_scratch
    source = locate_model(settings.model.name, settings.model.revision, weights=False)
    layout = choose_layout(settings.parallel, workers, source.architecture)
    require_consistent(settings, source.architecture)
    if source.revision and not from_scratch:
        locate_model(source.name, source.revision, weights=True)
    weights = None if from_scratch else WeightFiles(source)
    if weights:
        whole = Decoder(source.architecture, torch.float32, LoraSettings())
        weights.require_exactly(piece for _, pieces in stacks(whole) for piece in pieces)
    data = RunData(settings, source)
    return Job(override(settings, _resolved(settings, source, data, layout)), source, data, weights)


def _micro_batch_tokens(device: torch.device, layout: Layout, data: RunData) -> int:
    is_gathering = device.type == "cpu" and layout.shards > 1 and layout.pp == 1
    tokens = (
        _MICRO_BATCH_TOKENS["cpu, sharded" if is_gathering else device.type] * layout.token_ranks
    )
    if layout.pp == 1:
        return tokens
    dealt = data.order.batch_size * data.train.tokens / len(data.train) / layout.data_ranks
    return min(tokens, math.ceil(dealt / (_MICRO_BATCHES_FOR_EACH_STAGE * layout.pp)))


def _resolved(
    settings: RunSettings, source: ModelSource, data: RunData, layout: Layout
) -> dict[str, Any]:
    training, optimizer, lora = settings.training, settings.optimizer, settings.lora
    device, experts = default_device(), source.architecture.experts
    precision = fastest_precision(device) if training.precision == "auto" else training.precision
    exported = "fp32" if lora.merge else precision  # bf16 would round much of an adapter away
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
        or _micro_batch_tokens(device, layout, data),
        "training.balance_weight": experts.balance_weight
        if experts and training.balance_weight is None
        else training.balance_weight,
        "optimizer.lr": lr if optimizer.lr is None else optimizer.lr,
        "optimizer.warmup_steps": warmup
        if optimizer.warmup_steps is None
        else optimizer.warmup_steps,
        "lora.alpha": lora.scale * lora.rank or None,
        "parallel.devices": layout.devices,
        "parallel.layout": str(layout),
        "output.dir": str(Path(settings.output.dir).expanduser().absolute()),
        "output.dtype": exported if settings.output.dtype == "auto" else settings.output.dtype,
    }


def _absolute(pattern: str) -> str:
    path = Path(pattern).expanduser()
    if HubDataset.is_named_by(pattern):
        return pattern
    return str(path.absolute() if path.exists() else Path(glob.escape(str(Path.cwd()))) / path)
