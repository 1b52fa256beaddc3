"""A step on random weights and tokens, by Paceline and by transformers."""

from typing import Any

import numpy as np
import torch

from paceline import api
from paceline.data.batches import Batch, MicroBatch
from paceline.parallel.model import ParallelModel, Tuning
from paceline.planner import catalogue
from paceline.planner.recomputation import block_levels
from paceline.planner.workload import Examples, Slice, own_workload
from paceline.runtime.devices import DTYPES
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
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


def paceline_model(
    config: dict[str, Any], values: dict[str, Any], device: torch.device, length: int
) -> ParallelModel:
    """`values` are settings, by their dotted names."""
    settings = api.load_settings(None, {"training.recompute": "none"} | values)
    shape, training = Architecture.from_config(config), settings.training
    assert training.recompute != "auto"
    workload, stages = (
        own_workload(settings, shape, Examples.uniform(1, length)),
        [range(shape.n_layers)],
    )
    levels = block_levels(workload, Slice(length, recompute=training.recompute), stages)
    tuning = Tuning(
        levels, training.compile, training.fp8_scaling if training.precision == "fp8" else None
    )
    alone, dtype = ParallelSettings(layout="dp=1"), DTYPES[training.precision]
    model = ParallelModel(shape, dtype, settings.lora, World(device), alone, stages, tuning)

    def write(piece: Any, into: torch.Tensor) -> None:
        into.normal_(0, 0.02).add_(piece.start == "ones")

    model.fill(write)
    return model


def transformers_model(config: dict[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with device:
        built = AutoConfig.for_model(**config, use_cache=False)
        return AutoModelForCausalLM.from_config(built, dtype=dtype, attn_implementation="sdpa")
