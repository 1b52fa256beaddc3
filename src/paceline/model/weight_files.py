"""Read parts of tensors from a Hugging Face model's safetensors files."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paceline.model.slices import TensorSlice, fill
from paceline.spec.errors import UserError
from paceline.spec.model.params import EMBEDDING, HEAD
from paceline.spec.model.source import ModelSource
from paceline.spec.text_files import read_json_object

STORED_DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
"""PyTorch's dtypes by their names in a safetensors header."""

_FLOATS = ("F64", "F32", "F16", "BF16")
_ROWS_AT_ONCE_BYTES = 64 << 20


def wrong_base_error(name: str) -> UserError:
    return UserError(f"The weights of {name} are not those that the adapter was trained on.")


class WeightFiles:
    """A model's safetensors files. Opening them reads only their headers."""

    def __init__(self, model: ModelSource) -> None:
        self.model = model
        self._paths: dict[str, Path] = {}
        self._kinds: dict[str, tuple[tuple[int, ...], str]] = {}
        for path in _weight_paths(model):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    stored = file.get_slice(name)
                    self._paths[name] = path
                    self._kinds[name] = (tuple(stored.get_shape()), stored.get_dtype())

    def require_complete(self) -> None:
        """Refuse files that do not hold exactly the tensors of the model's spec."""
        wanted = {self._stored_name(x.name): x.shape for x in self.model.spec.params.values()}
        model = self.model.name
        if missing := sorted(wanted.keys() - self._kinds.keys()):
            raise UserError(f"The weights of {model} lack {_some(missing)}.")
        extra = [name for name in self._kinds.keys() - wanted.keys() if "rotary_emb" not in name]
        if f"{HEAD}.weight" in extra and self._is_copy(f"{HEAD}.weight", f"{EMBEDDING}.weight"):
            extra.remove(f"{HEAD}.weight")
        if extra:
            raise UserError(
                f"The weights of {model} hold {_some(sorted(extra))}, "
                "for which its config.json has no place."
            )
        for name, shape in wanted.items():
            stored_shape, dtype = self._kinds[name]
            # A stored table is smaller than the spec's if tokens have been added.
            if name in (f"{EMBEDDING}.weight", f"{HEAD}.weight") and self.model.original:
                shape = (self.model.original.spec.vocab_size, *shape[1:])
            if stored_shape != shape:
                raise UserError(
                    f"{name} of {model} has shape {stored_shape}, but config.json makes it {shape}."
                )
            if dtype not in _FLOATS:
                raise UserError(
                    f"{name} of {model} is quantised ({dtype}). Use unquantised weights."
                )

    def digest(self) -> str:
        """A hash of each tensor's first row, which is quick and tells fine-tunes apart."""
        digest = xxhash.xxh3_64()
        for path in sorted(set(self._paths.values())):
            with _open(path) as file:
                for name in sorted(file.keys()):
                    if self._kinds[name][0]:
                        digest.update(file.get_slice(name)[:1].float().numpy().tobytes())
        return digest.hexdigest()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (shape, _) in self._kinds.items()}

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {name: STORED_DTYPES[dtype] for name, (_, dtype) in self._kinds.items()}

    def as_stored(self, name: str) -> Tensor:
        with _open(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def rows(self, table: str, ids: Iterable[int]) -> Tensor:
        """Rows of an embedding in fp32. A new token gets the mean of its text's old rows.

        So it starts near its meaning, and is never likelier than the likeliest of those tokens.
        """
        spellings = dict(zip(self.model.spec.new_tokens, self.model.spellings, strict=True))
        with _open(self._paths[table := self._stored_name(table)]) as file:
            stored = file.get_slice(table)
            parts = ([stored[each] for each in spellings.get(token, [token])] for token in ids)
            return torch.stack([torch.stack(each).float().mean(0) for each in parts])

    def read(self, shard: TensorSlice, into: Tensor) -> None:
        if shard.param.role == "token_rows":
            into.copy_(self.rows(f"{shard.param.module}.weight", shard.token_ids)[shard.index])
        elif shard.param.role == "embedding" and self.model.spec.new_tokens:
            self._read_grown(shard, into)
        else:
            self._copy(shard, into)

    def read_rounded(self, shard: TensorSlice) -> Tensor:
        """The slice in fp32, rounded by its quantization if it has one."""
        if (quantization := shard.quantization) is None:
            self.read(shard, whole := torch.empty(shard.shape))
            return whole
        quantized = torch.empty(shard.shape[0], quantization.row_bytes, dtype=torch.uint8)
        fill(shard, quantized, self.read)
        return quantization.dequantize(quantized, torch.float32).contiguous()

    def _read_grown(self, shard: TensorSlice, into: Tensor) -> None:
        (rows, columns), name = shard.region, self._stored_name(shard.name)
        stored = range(rows.start, min(rows.stop, self._kinds[name][0][0]))
        self._copy(dataclasses.replace(shard, region=(stored, columns)), into[: len(stored)])
        for token in (each for each in self.model.spec.new_tokens if each in rows):
            into[token - rows.start] = self.rows(name, [token])[0, columns.start : columns.stop]

    def _copy(self, shard: TensorSlice, into: Tensor) -> None:
        """Copy a slice a few rows at a time, so that little of the file is in memory at once."""
        name, rows = self._stored_name(shard.name), len(into)
        height = max(_ROWS_AT_ONCE_BYTES // (4 * shard.param.shape[-1]), 1)
        for top in range(0, rows, height):
            part = shard.narrow(0, range(top, min(top + height, rows)))
            with _open(self._paths[name]) as file:
                into[top : top + height].copy_(file.get_slice(name)[part.index])

    def _stored_name(self, name: str) -> str:
        """A tensor's name in the files. A tied embedding may be stored as the LM head."""
        is_tied = self.model.spec.tied_embeddings and name == f"{EMBEDDING}.weight"
        head = f"{HEAD}.weight"
        return head if is_tied and name not in self._paths and head in self._paths else name

    def _is_copy(self, name: str, other: str) -> bool:
        return self.as_stored(name).equal(self.as_stored(other))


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


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
