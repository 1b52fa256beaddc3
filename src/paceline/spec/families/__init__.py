"""The model families that Paceline's decoder implements. Each module here registers its own."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from paceline.spec.errors import UserError
from paceline.spec.model.config import FAMILIES, Config
from paceline.spec.model.estimate import estimate_spec
from paceline.spec.model.model import ModelSpec

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def is_native(config: Mapping[str, Any]) -> bool:
    """Whether Paceline's decoder implements this model. Its feed-forward layers are SwiGLU."""
    has_family = isinstance(name := config.get("model_type"), str) and name in FAMILIES
    return has_family and config.get("hidden_act") in (None, "silu", "swish")


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    """The spec of a `config.json`. A model of no family here runs on transformers' modules."""
    if is_native(config):
        function, defaults = FAMILIES[config["model_type"]]
        return function(Config(config, defaults))
    if not isinstance(name := config.get("model_type"), str):
        raise UserError(f"model_type must name the kind of model, and is {name!r}.")
    if config.get("quantization_config"):
        raise UserError("quantization_config is not supported. Use unquantised weights.")
    return estimate_spec(config, "transformers")
