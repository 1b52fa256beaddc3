"""Write trained weights as a Hugging Face model, or as a PEFT adapter."""

import json
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from paceline.checkpoint.as_published import AsPublished
from paceline.checkpoint.assemble import Assembly
from paceline.checkpoint.merging import Merged, Tensors
from paceline.checkpoint.tensor_files import write_file, write_sharded
from paceline.model.adapter_base import AdapterBase
from paceline.model.slices import LocalSlice
from paceline.model.weight_files import WeightFiles
from paceline.runtime.world import World
from paceline.spec.errors import RunError
from paceline.spec.families import is_native
from paceline.spec.model.params import TOKEN_ROWS
from paceline.spec.model.source import ADAPTER_WEIGHTS, ModelSource
from paceline.spec.settings.sections import LoraSettings
from paceline.spec.text_files import read_json_object


@dataclass(frozen=True)
class Description:
    """Everything that an exported model's folder needs, except for the weights."""

    base: str
    revision: str | None
    files: Mapping[str, bytes]
    """The config, the tokenizer and the like, by their paths in the folder."""
    new_tokens: range = range(0)

    @classmethod
    def of(
        cls, source: ModelSource, chat_template: str | None = None, stop_ids: Collection[int] = ()
    ) -> "Description":
        files, spec = source.files(), source.spec
        # Every version of transformers reads the older spelling of RoPE, which so stays as it is.
        rope = spec.rope.to_config() if spec.rope and "rope_parameters" in source.config else {}
        files["config.json"] = _json(source.config | rope)
        if chat_template is not None:
            files["chat_template.jinja"] = chat_template.encode()
        files |= _with_stop_tokens(source, stop_ids)
        return cls(source.name, source.revision, files, spec.new_tokens)


@dataclass(frozen=True)
class Origin:
    """What a run started from, and which of its tensors the run has changed."""

    weights: WeightFiles | None = None
    digest: str | None = None
    trained: Collection[str] = ()


def export(
    weights: Iterable[LocalSlice],
    world: World,
    folder: Path,
    description: Description,
    lora: LoraSettings,
    dtype: torch.dtype,
    origin: Origin,
) -> None:
    """All ranks call this, and rank 0 writes."""
    assembly = Assembly((w for w in weights if w[0].param.is_adapter or not lora.rank), world)
    if world.rank:
        list(assembly)
    else:
        write_folder(folder, assembly, description, lora, dtype, origin)


def write_folder(
    folder: Path,
    tensors: Tensors,
    description: Description,
    lora: LoraSettings,
    dtype: torch.dtype,
    origin: Origin,
) -> None:
    """Write the folder atomically, replacing any that was there.

    Files that the user has added to that one, such as a model card, are kept.
    """
    partial, old = (folder.with_name(f".{folder.name}.{each}") for each in ("partial", "old"))
    files = dict(description.files)
    config = json.loads(files.pop("config.json"))
    if lora.merge:
        assert origin.weights and origin.digest
        tensors = Merged(tensors, origin.weights, origin.digest, lora)
    try:
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)
        if lora.rank and not lora.merge:
            adapter_config = _write_adapter(partial, tensors, description, lora, origin)
            files["adapter_config.json"] = adapter_config
        else:
            files["config.json"] = _write_model(partial, tensors, config, dtype, origin)
        for name, content in files.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_bytes(content)
        if folder.exists():
            shutil.copytree(folder, partial, ignore=_ours(folder, files), dirs_exist_ok=True)
            folder.rename(old)
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise RunError(f"The model could not be written to {folder}: {error.strerror}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _ours(folder: Path, files: Collection[str]) -> Callable[[str, list[str]], list[str]]:
    """For `copytree` to ignore: the files that an export writes, and not the user's own."""
    weights = ("model*.safetensors*", "adapter_model.safetensors")
    patterns = (*files, *weights, "config.json", "adapter_config.json")
    written = {path for pattern in patterns for path in folder.glob(pattern)}
    return lambda parent, names: [name for name in names if Path(parent, name) in written]


def _write_model(
    folder: Path, tensors: Tensors, config: dict[str, Any], dtype: torch.dtype, origin: Origin
) -> bytes:
    """Write the weights, and return the content of config.json."""
    dtypes = dict.fromkeys(tensors.shapes, dtype)
    if isinstance(tensors, Merged) and dtype == torch.float32:  # or else rounding was asked for
        dtypes |= tensors.untouched
    if not is_native(config):
        tensors = published = AsPublished(tensors, origin.trained, config, origin.weights, dtype)
        dtypes = published.dtypes
    write_sharded(folder, tensors.shapes, (tensor for _, tensor in tensors), dtypes)
    name = str(dtype).removeprefix("torch.")
    return _json(config | {"dtype": name, "torch_dtype": name})


def _write_adapter(
    folder: Path, tensors: Tensors, description: Description, lora: LoraSettings, origin: Origin
) -> bytes:
    """Write the weights, and return the content of adapter_config.json."""
    shapes = {f"base_model.model.{name}": shape for name, shape in tensors.shapes.items()}
    values = (tensor for _, tensor in tensors)
    dtypes, base = dict.fromkeys(shapes, torch.float32), AdapterBase(origin.digest, lora.base_bits)
    write_file(folder / ADAPTER_WEIGHTS, shapes, values, dtypes, base.metadata)
    tables = [name.removesuffix(TOKEN_ROWS).split(".")[-1] for name in shapes if TOKEN_ROWS in name]
    new = {name: [*lora.token_rows(description.new_tokens)] for name in tables}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": description.base,
        "revision": description.revision,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({name.split(".")[-3] for name in shapes if ".lora_" in name}),
        **({"trainable_token_indices": new} if new else {}),
        "inference_mode": True,
    }
    return _json(config)


def _with_stop_tokens(source: ModelSource, stop_ids: Collection[int]) -> dict[str, bytes]:
    """Add `stop_ids` to generation_config.json. A base model may not stop at the end of a turn."""
    path = source.folder / "generation_config.json"
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    special = {key: source.config.get(key) for key in keys}
    config = read_json_object(path) if path.is_file() else special
    known = config.get("eos_token_id")
    known = [known] if isinstance(known, int) else known or []
    if new := [each for each in stop_ids if each not in known]:
        config |= {"eos_token_id": known + new, "_from_model_config": False}
        return {path.name: _json(config)}
    return {}


def _json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
