"""Find the config of a model to plan for."""

from pathlib import Path
from typing import Any

from paceline.planner import catalogue
from paceline.spec.errors import UserError, suggest
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.source import HUB_NAME, fetch_config, spec_of
from paceline.spec.settings.sections import ModelSettings


def find_spec(model: ModelSettings) -> tuple[str, ModelSpec]:
    name, config = find_config(model)
    return name, spec_of(name, config)


def find_config(model: ModelSettings) -> tuple[str, dict[str, Any]]:
    """The name that a run would use, and the config. The catalog spares a download."""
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
