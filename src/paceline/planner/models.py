"""Find the shape of a model to plan for."""

from pathlib import Path

from paceline.planner import catalogue
from paceline.spec.any_config import read_shape
from paceline.spec.errors import UserError, suggest
from paceline.spec.settings import ModelSettings
from paceline.spec.shape import Shape
from paceline.spec.source import HUB_NAME, fetch_config


def find_shape(model: ModelSettings) -> tuple[str, Shape]:
    """The name that a run would use, and the shape. The catalogue spares a download."""
    name = model.name
    if not name:
        raise UserError("Give --model, as a flag or in a run file.")
    is_here = len(name) < 255 and Path(name).expanduser().exists()
    if not is_here and not model.revision and (entry := catalogue.model_entry(name)):
        return entry["hub"], read_shape(entry)
    if not is_here and not HUB_NAME.fullmatch(name):
        raise UserError(
            f"--model {name} is not a folder, a config.json, a Hub name or in the catalogue. "
            f"{suggest(name, catalogue.names('models'), most=3)}"
        )
    config = fetch_config(name, model.revision)
    try:
        return name, read_shape(config)
    except UserError as error:
        raise UserError(f"config.json of {name}: {error}") from None
