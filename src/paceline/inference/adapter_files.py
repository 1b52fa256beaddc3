"""A LoRA adapter in PEFT's format, checked against its base model before any of it is loaded."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from paceline.spec.errors import UserError
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.params import EMBEDDING, HEAD, TOKEN_ROWS
from paceline.spec.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MERGING
from paceline.spec.text_files import read_json_object

_PREFIX = "base_model.model."
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# The keys of PEFT's `LoraConfig` that are followed here, or that bear only on training.
_KNOWN = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|r|lora_alpha|lora_dropout|use_rslora|rank_pattern|fan_in_fan_out|bias|init_lora_weights"
    r"|(target|exclude)_modules|layers_(to_transform|pattern)|trainable_token_indices"
    r"|ensure_weight_tying|megatron_core|qalora_group_size|eva_config|runtime_config"
    r"|unsloth_fixed"
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_numbers = count()


class TokenRows(NamedTuple):
    """Rows of the embedding or the LM head that replace the base model's."""

    tensor: str
    ids: tuple[int, ...]


@dataclass(frozen=True)
class AdapterFile:
    """An opened adapter. Each has a new `number`, so a replaced file shares no KV cache."""

    number: int
    path: Path
    changed_ns: int
    layers: Mapping[str, tuple[str, str, float]] = field(compare=False)
    """By the name of the base weight: the names of its A and B tensors, and its scale."""
    rows: Mapping[str, TokenRows] = field(compare=False)
    """The trained token rows, by the name of their table."""
    cost: float = field(compare=False)
    """The cost of a token with this adapter, relative to one without."""


def open_adapter(folder: Path, spec: ModelSpec) -> AdapterFile:
    config, path = read_json_object(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS
    _require_supported(folder, config)
    try:
        with safe_open(path, "pt") as file:
            stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    matrices = {name: x.shape for name, x in spec.params.items() if x.role == "matrix"}
    layers, rows = {}, _token_rows(folder, config, stored, spec)
    for name in stored.keys() - {each.tensor for each in rows.values()}:
        match = _TENSOR.fullmatch(name)
        if not match or (weight := f"{match[1]}.weight") not in matrices:
            raise UserError(
                f"{path} holds {name}, which is no adapter of this model's attention or "
                f"feed-forward layers. {MERGING}"
            )
        a, b = (f"{name[: match.start(2)]}{each}.weight" for each in "AB")
        (outputs, inputs), rank = matrices[weight], next(iter(stored.get(a, ())), 0)
        if not rank or (stored.get(a), stored.get(b)) != ((rank, inputs), (outputs, rank)):
            raise UserError(f"{name} of {folder} does not fit this model. Is it for another base?")
        divisor = math.sqrt(rank) if config.get("use_rslora") else rank
        layers[weight] = (a, b, config["lora_alpha"] / divisor)
    _require_complete(folder, config, matrices, layers)
    cost = 1 + sum(map(math.prod, stored.values())) / sum(map(math.prod, matrices.values()))
    return AdapterFile(next(_numbers), path, path.stat().st_mtime_ns, layers, rows, cost)


def _require_supported(folder: Path, config: Mapping[str, Any]) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise UserError(f"{folder} is not a LoRA adapter.")
    used = [f"{key} = {x!r:.60}" for key, x in config.items() if x and not _KNOWN.fullmatch(key)]
    if (start := config.get("init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE:
        used.insert(0, f"init_lora_weights = {start!r}")
    if config.get("bias", "none") != "none":
        used.append("bias")
    if used:
        raise UserError(f"{folder} uses {used[0]}, which is not supported. {MERGING}")
    if not isinstance(config.get("lora_alpha"), int | float):
        raise UserError(f"{folder / ADAPTER_CONFIG} has no lora_alpha.")


def _token_rows(
    folder: Path, config: Mapping[str, Any], stored: Mapping[str, Any], spec: ModelSpec
) -> dict[str, TokenRows]:
    given = config.get("trainable_token_indices") or {}
    tables = {each.rpartition(".")[2]: each for each in (EMBEDDING, HEAD)}
    rows = {}
    for key, ids in (given if isinstance(given, dict) else {EMBEDDING: given}).items():
        table = tables.get(key.rpartition(".")[2], key)
        tensor = f"{_PREFIX}{table}{TOKEN_ROWS}"
        if not isinstance(ids, list) or stored.get(tensor) != (len(ids), spec.hidden_size):
            raise UserError(f"{folder / ADAPTER_WEIGHTS} lacks {tensor}, as its config has it.")
        if not all(isinstance(each, int) and 0 <= each < spec.vocab_size for each in ids):
            raise UserError(
                f"{folder} has new tokens beyond its base's vocabulary, so it cannot be used as an "
                f"adapter here. {MERGING}"
            )
        rows[table] = TokenRows(tensor, tuple(ids))
    if spec.tied_embeddings and rows:
        return dict.fromkeys((EMBEDDING, HEAD), rows.get(EMBEDDING) or rows[HEAD])
    return rows


def _require_complete(
    folder: Path, config: Mapping[str, Any], matrices: Collection[str], found: Collection[str]
) -> None:
    """Refuse an adapter that lacks a target layer, as a sharded trainer's may."""
    try:
        missing = [
            x for x in matrices if x not in found and _is_target(config, x[: -len(".weight")])
        ]
    except (re.error, TypeError) as error:
        raise UserError(f"{folder / ADAPTER_CONFIG} names its layers wrongly: {error}.") from None
    if missing:
        more = f" and {len(missing) - 1:,} more layers" * (len(missing) > 1)
        raise UserError(
            f"{folder / ADAPTER_WEIGHTS} lacks the adapter of {missing[0]}{more}, which its "
            "config names. It was not saved whole."
        )
    if not found:
        raise UserError(f"{folder / ADAPTER_WEIGHTS} holds no adapter of any layer.")


def _is_target(config: Mapping[str, Any], module: str) -> bool:
    """Match as PEFT does: a string is a regex for the whole name, and a list has suffixes."""

    def is_named(names: str | Collection[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or re.fullmatch(names, module) is not None
        return any(module == each or module.endswith(f".{each}") for each in names)

    layers = config.get("layers_to_transform")
    layers = [layers] if isinstance(layers, int) else layers
    return (
        is_named(config.get("target_modules") or ("q_proj", "v_proj"))
        and not is_named(config.get("exclude_modules") or ())
        and (not layers or int(module.split(".")[2]) in layers)
    )
