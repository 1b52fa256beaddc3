"""The model families that Paceline's decoder implements. Each module here registers its own."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.spec.errors import Unsupported, UserError
from paceline.spec.model.config import FAMILIES, MULTIMODAL, Config, text_config
from paceline.spec.model.estimate import estimate_spec
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.quantization import PublishedQuantization

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

_TOWERS = r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."


def read_spec(config: Mapping[str, Any], implementation: str = "auto") -> ModelSpec:
    """The spec of a `config.json`. What no family here implements runs on transformers' modules."""
    if not isinstance(name := config.get("model_type"), str):
        raise UserError(f"model_type must name the kind of model, and is {name!r}.")
    spec, quantization = None, PublishedQuantization.of(config)
    notices = [quantization.notice] if quantization else []
    if implementation != "transformers" and MULTIMODAL.get(name, name) in FAMILIES:
        try:
            spec = _native_spec(config)
        except Unsupported as reason:
            notices.append(f"{reason} So the model runs on transformers' modules.")
    spec = spec or estimate_spec(config, "transformers")
    return replace(spec, notices=(*notices, *spec.notices))


def _native_spec(config: Mapping[str, Any]) -> ModelSpec:
    function, defaults = FAMILIES[(text := text_config(config))["model_type"]]
    spec = function(Config(text, defaults))
    if config["model_type"] not in MULTIMODAL:
        return spec
    if config["model_type"] == "gemma3" and spec.logit_soft_cap:
        raise Unsupported("transformers leaves final_logit_softcapping out of this class.")
    unused = (*spec.unused_tensors, _TOWERS)
    return replace(
        spec, family=config["model_type"], prefix="model.language_model", unused_tensors=unused
    )
