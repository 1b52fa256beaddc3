"""The shape of a mixture of experts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertShape:
    count: int
    top_k: int
    width: int
    """Each expert's intermediate size."""
    renormalize: bool
    """Whether the chosen experts' probabilities are scaled to sum to 1."""
    layers: tuple[int, ...]
    """The layers that have experts. The others have a plain feed-forward layer."""
    balance_weight: float
    module_name: str
    projection_names: tuple[str, str, str]
    """What the weight files call the gate, up and down projections."""
