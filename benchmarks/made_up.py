"""A step on random weights and tokens, by Paceline and by transformers."""

from typing import Any

import numpy as np
import torch

from paceline import api
from paceline.data.batches import Batch, MicroBatch
from paceline.parallel.model import ParallelModel
from paceline.parallel.tuning import Tuning
from paceline.planner import catalogue
from paceline.planner.workload import Examples, own_workload
from paceline.runtime.backend import DTYPES
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.spec.run_file import override
from paceline.spec.settings import ParallelSettings


def config_of(name: str, **changes: Any) -> dict[str, Any]:
    """From the planner's catalogue."""
    entry = catalogue.model_entry(name)
    assert entry is not None
    return {key: value for key, value in entry.items() if key != "hub"} | changes


def random_batch(vocabulary: int, rows: int, length: int) -> Batch:
    """Each token but a row's last predicts the next."""
    tokens = np.random.default_rng(0).integers(vocabulary, size=rows * length)
    places = np.flatnonzero(np.arange(1, len(tokens) + 1) % length)
    packed = MicroBatch(tokens, [length] * rows, places, tokens[places + 1], filler=0)
    return Batch([packed], len(tokens), len(places), flops=0)


def _settings(values: dict[str, Any]) -> api.RunSettings:
    return api.load_settings(None, {"training.recompute": "none"} | values)


def tuning_for(config: dict[str, Any], values: dict[str, Any], length: int) -> Tuning:
    """`values` are settings, by their dotted names."""
    settings, shape = _settings(values), Architecture.from_config(config)
    workload = own_workload(settings, shape, Examples.uniform(1, length))
    values = {"training.micro_batch_tokens": length, "parallel.layout": "dp=1"}
    return Tuning.of(override(settings, values), workload, [range(shape.n_layers)])


def paceline_model(
    config: dict[str, Any], values: dict[str, Any], device: torch.device, length: int
) -> ParallelModel:
    settings, shape = _settings(values), Architecture.from_config(config)
    model = ParallelModel(
        *(shape, DTYPES[settings.training.precision], settings.lora, World(device)),
        *(
            ParallelSettings(layout="dp=1"),
            [range(shape.n_layers)],
            tuning_for(config, values, length),
        ),
    )

    def write(piece: Any, into: torch.Tensor) -> None:
        into.normal_(0, 0.02).add_(piece.start == "ones")

    model.fill(write)
    return model


def transformers_model(config: dict[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with device:
        built = AutoConfig.for_model(**config, use_cache=False)
        return AutoModelForCausalLM.from_config(built, dtype=dtype, attn_implementation="sdpa")
