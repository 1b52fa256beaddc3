"""A LoRA adapter in PEFT's format, checked against its base model before any of it is loaded."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from safetensors import SafetensorError, safe_open

from paceline.model.weight_files import whole_pieces
from paceline.spec.architecture import Architecture
from paceline.spec.errors import UserError
from paceline.spec.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from paceline.spec.text_files import read_json_object

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_UNSUPPORTED = (
    "use_dora",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
)
_numbers = count()


@dataclass(frozen=True)
class AdapterFile:
    """Each opening is another adapter, so a file that is replaced shares no cache with its past."""

    number: int
    path: Path
    changed_ns: int
    layers: Mapping[str, tuple[str, str, float]] = field(compare=False)
    """By the name of the weight that each adds to: the names of its A and B, and its scale."""
    cost: float = field(compare=False)
    """What a token costs with it, as a multiple of what one costs without."""


def open_adapter(folder: Path, shape: Architecture) -> AdapterFile:
    config, path = read_json_object(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS
    if config.get("peft_type", "LORA") != "LORA":
        raise UserError(f"{folder} is not a LoRA adapter.")
    if unsupported := [key for key in _UNSUPPORTED if config.get(key)]:
        raise UserError(
            f"{folder} uses {unsupported[0]}, which is not supported. Merge it with PEFT."
        )
    if config.get("trainable_token_indices"):
        raise UserError(
            f"{folder} has new tokens, so it cannot be used as an adapter here. "
            "`paceline export RUN --merge` makes a whole model of it."
        )
    if not isinstance(alpha := config.get("lora_alpha"), int | float):
        raise UserError(f"{folder / ADAPTER_CONFIG} has no lora_alpha.")
    try:
        with safe_open(path, "pt") as file:
            stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    matrices = {
        piece.name: piece.full_shape
        for piece in whole_pieces(shape)
        if piece.name.endswith("_proj.weight") and ".experts." not in piece.name
    }
    layers = {}
    for name in stored:
        match = _TENSOR.fullmatch(name)
        if not match or (weight := f"{match[1]}.weight") not in matrices:
            raise UserError(
                f"{path} holds {name}, which is no adapter of this model's attention or "
                "feed-forward layers."
            )
        a, b = (f"{name[: match.start(2)]}{each}.weight" for each in "AB")
        (outputs, inputs), rank = matrices[weight], next(iter(stored.get(a, ())), 0)
        if not rank or (stored.get(a), stored.get(b)) != ((rank, inputs), (outputs, rank)):
            raise UserError(f"{name} of {folder} does not fit this model. Is it for another base?")
        layers[weight] = (a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    cost = 1 + sum(map(math.prod, stored.values())) / sum(map(math.prod, matrices.values()))
    return AdapterFile(next(_numbers), path, path.stat().st_mtime_ns, layers, cost)
