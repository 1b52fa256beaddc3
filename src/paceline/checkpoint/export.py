"""Write trained weights as a Hugging Face model, or as a PEFT adapter."""

import json
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.assemble import Assembly
from paceline.checkpoint.tensor_files import write_file, write_sharded
from paceline.model.pieces import Held
from paceline.runtime.world import World
from paceline.spec.errors import RunError
from paceline.spec.settings import LoraSettings
from paceline.spec.source import TOKENIZER_FILES, ModelSource, read_json_object


def export(
    weights: Iterable[Held],
    world: World,
    folder: Path,
    source: ModelSource,
    lora: LoraSettings,
    dtype: torch.dtype,
    chat_template: str | None = None,
    stop_ids: Collection[int] = (),
) -> None:
    """All ranks call this, and rank 0 writes. The folder appears whole or not at all."""
    adapter_only = lora.rank and not lora.merge
    assembly = Assembly((w for w in weights if w[0].is_adapter or not adapter_only), world)
    if world.rank:
        list(assembly)
        return
    partial = folder.with_name(f"{folder.name}.partial")
    try:
        partial.mkdir()
        if adapter_only:
            _write_adapter(partial, assembly, source, lora)
        else:
            _write_model(partial, assembly, source, lora, dtype)
        _copy_tokenizer(partial, source, chat_template)
        _add_stop_tokens(partial, source, stop_ids)
        partial.rename(folder)
    except OSError as error:
        raise RunError(f"The model could not be written to {folder}: {error.strerror}.") from None


def _write_model(
    folder: Path, assembly: Assembly, source: ModelSource, lora: LoraSettings, dtype: torch.dtype
) -> None:
    shapes = {name: shape for name, shape in assembly.shapes.items() if ".lora_" not in name}
    write_sharded(folder, shapes, _merged(assembly, lora), dtype)
    name = str(dtype).removeprefix("torch.")
    config = source.config | source.architecture.rope.to_config()
    _write_json(folder / "config.json", config | {"dtype": name, "torch_dtype": name})


def _merged(tensors: Iterable[tuple[str, Tensor]], lora: LoraSettings) -> Iterator[Tensor]:
    """In order of name, a layer's lora_A and lora_B come just before its weight."""
    adapter: list[Tensor] = []
    for name, tensor in tensors:
        if ".lora_" in name:
            adapter.append(tensor)
        elif adapter:
            yield tensor.addmm_(adapter.pop(), adapter.pop(), alpha=lora.scale)
        else:
            yield tensor


def _write_adapter(
    folder: Path, assembly: Assembly, source: ModelSource, lora: LoraSettings
) -> None:
    shapes = {f"base_model.model.{name}": shape for name, shape in assembly.shapes.items()}
    tensors = (tensor for _, tensor in assembly)
    write_file(folder / "adapter_model.safetensors", shapes, tensors, torch.float32)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "revision": source.revision,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({name.split(".")[-3] for name in shapes}),
        "inference_mode": True,
    }
    _write_json(folder / "adapter_config.json", config)


def _copy_tokenizer(folder: Path, source: ModelSource, chat_template: str | None) -> None:
    for pattern in (*TOKENIZER_FILES, "generation_config.json"):
        for path in source.folder.glob(pattern):
            copy = folder / path.relative_to(source.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    if chat_template is not None:
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")


def _add_stop_tokens(folder: Path, source: ModelSource, stop_ids: Collection[int]) -> None:
    """A base model may stop only at the end of a text, and not at the end of a turn."""
    path = folder / "generation_config.json"
    special = {
        key: source.config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    config = read_json_object(path) if path.is_file() else special
    known = config.get("eos_token_id")
    known = [known] if isinstance(known, int) else known or []
    if new := [each for each in stop_ids if each not in known]:
        _write_json(path, config | {"eos_token_id": known + new, "_from_model_config": False})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
