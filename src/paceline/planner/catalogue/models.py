"""Find the shape of a model to plan for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.planner import catalogue
from paceline.spec.any_config import read_shape
from paceline.spec.errors import UserError, suggest
from paceline.spec.model.source import HUB_NAME, fetch_config
from paceline.spec.settings.sections import ModelSettings
from paceline.spec.shape import Shape


def find_shape(model: ModelSettings) -> tuple[str, Shape]:
    name, config = find_config(model)
    return name, shape_of(name, config, read_shape)


def shape_of(name: str, config: dict[str, Any], read: Callable[[dict[str, Any]], Shape]) -> Shape:
    try:
        return read(config)
    except (UserError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise UserError(f"config.json of {name}: {error}") from None


def find_config(model: ModelSettings) -> tuple[str, dict[str, Any]]:
    """The name that a run would use, and the config. The catalogue spares a download."""
    name = model.name
    if not name:
        raise UserError("Give --model, as a flag or in a run file.")
    is_here = len(name) < 255 and Path(name).expanduser().exists()
    if not is_here and not model.revision and (entry := catalogue.model_entry(name)):
        return entry["hub"], entry
    if not is_here and not HUB_NAME.fullmatch(name):
        raise UserError(
            f"--model {name} is not a folder, a config.json, a Hub name or in the catalogue. "
            f"{suggest(name, catalogue.names('models'), most=3)}"
        )
    return name, fetch_config(name, model.revision)
