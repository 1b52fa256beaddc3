"""The tensors of a model's safetensors files, by their names there."""

import re
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paceline.model.quantized_formats import ACTIVATION_SCALES, Quantized, find_quantized
from paceline.spec.errors import UserError
from paceline.spec.model.quantization import PublishedQuantization
from paceline.spec.model.source import ModelSource
from paceline.spec.text_files import read_json_object

STORED_DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
"""PyTorch's dtypes by their names in a safetensors header."""


class StoredTensors:
    """Opening them reads only the files' headers. Quantized tensors appear as if they were not."""

    def __init__(self, model: ModelSource) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._paths: dict[str, Path] = {}
        for path in _weight_paths(model):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    stored, self._paths[name] = file.get_slice(name), path
                    self.shapes[name] = tuple(stored.get_shape())
                    self.dtypes[name] = STORED_DTYPES.get(stored.get_dtype(), torch.uint8)
        self._quantized: dict[str, Quantized] = {}
        if config := PublishedQuantization.of(model.config):
            self._quantized = find_quantized(self.shapes, self._read, config)
            parts = {part for each in self._quantized.values() for part in each.parts}
            for name in parts | {*filter(re.compile(ACTIVATION_SCALES).fullmatch, self.shapes)}:
                del self.shapes[name], self.dtypes[name]
            self.shapes |= {name: each.shape for name, each in self._quantized.items()}
            self.dtypes |= dict.fromkeys(self._quantized, torch.bfloat16)

    def is_quantized(self, name: str) -> bool:
        return name in self._quantized

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """A tensor, or a slice of its first dimension."""
        if (quantized := self._quantized.get(name)) is None:
            return self._read(name, rows)
        try:
            return quantized.values(self._read, rows or slice(0, quantized.shape[0]))
        except (KeyError, IndexError, RuntimeError) as error:
            raise UserError(f"The quantized {name} is not whole: {error}") from None

    def digest(self) -> str:
        """A hash of each tensor's first row, which is quick and tells fine-tunes apart."""
        digest = xxhash.xxh3_64()
        for path in sorted(set(self._paths.values())):
            with _open(path) as file:
                for name in sorted(file.keys()):
                    if (stored := file.get_slice(name)).get_shape():
                        digest.update(stored[:1].float().numpy().tobytes())
        return digest.hexdigest()

    def _read(self, name: str, rows: slice | None = None) -> Tensor:
        with _open(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
        return tensor


def _weight_paths(model: ModelSource) -> list[Path]:
    single = model.weights_folder / "model.safetensors"
    index = model.weights_folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise UserError(
            f"{model.name} has no model.safetensors. Paceline never unpickles weights, such as "
            "pytorch_model.bin: save them again with transformers, or use --from-scratch."
        )
    listed = read_json_object(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(each, str) for each in listed.values()):
        raise UserError(f"{index} has no weight_map from tensors to files.")
    return [model.weights_folder / Path(name).name for name in sorted(set(listed.values()))]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read; is the download whole? {error}") from None
