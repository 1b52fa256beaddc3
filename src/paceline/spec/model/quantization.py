"""The `quantization_config` of a model that was published with quantized weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.spec.errors import UserError

_METHODS = ("bitsandbytes", "compressed-tensors", "fp8", "mxfp4")
_FORMATS = ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")


class PublishedQuantization(NamedTuple):
    """What is needed to read such weights, beyond the names and shapes of their tensors."""

    method: str
    blocks: tuple[tuple[int, int], ...]
    """The (rows, columns) that may share a scale. The last block of a matrix may be smaller."""
    bits: tuple[int, ...]
    """The widths of the integers that may be packed into int32."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "PublishedQuantization | None":
        sections = (config, config.get("text_config") or {})
        given = next(filter(None, (each.get("quantization_config") for each in sections)), None)
        if not given:
            return None
        is_bitsandbytes = given.get("load_in_4bit") or given.get("load_in_8bit")
        method = given.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)
        groups = [*(given.get("config_groups") or {}).values()]
        formats = {each.get("format") for each in (given, *groups)} - {
            None,
            "dense",
            "mixed-precision",
        }
        has_pruning = (given.get("sparsity_config") or {}).get("format", "dense") != "dense"
        unknown = [
            *([f"quant_method = {method!r}"] if method not in _METHODS else []),
            *(f"format = {x!r}" for x in formats if x.removesuffix("-quantized") not in _FORMATS),
            *["transform_config"] * bool(given.get("transform_config")),
            *["sparsity_config"] * has_pruning,
        ]
        if unknown:
            raise UserError(
                f"quantization_config has {unknown[0]}, which Paceline cannot read. It reads "
                f"{', '.join(_METHODS)}. Use the model's unquantized weights."
            )
        weights = [each.get("weights") or {} for each in groups]
        blocks = [given.get("weight_block_size"), *(x.get("block_structure") for x in weights)]
        blocks += [(1, x["group_size"]) for x in weights if (x.get("group_size") or 0) > 0]
        bits = {each["num_bits"] for each in weights if each.get("type", "int") == "int" and each}
        return cls(method, tuple((x[0], x[1]) for x in blocks if x), tuple(sorted(bits)))

    @property
    def notice(self) -> str:
        return (
            f"The weights are published in {self.method}. They are dequantized as they are loaded, "
            "and activations are not quantized. lora.base_bits and --weight-bits hold them in "
            "fewer bits."
        )
