"""How far a run is into its data."""

from pydantic import BaseModel


class Place(BaseModel, frozen=True):
    step: int = 0
    examples: int = 0
    tokens: float = 0
    """As the budget counts them."""
    cursors: dict[str, int] = {}
    """The examples that have been taken of each source, which is known by its content."""
