"""The results of profiling a module. Importing this does not load torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModuleProfile:
    """A module's figures include those of the modules inside it. All are this rank's own."""

    name: str
    """As in `named_modules`, so the root's is empty."""
    kind: str
    parameters: int
    forward_flops: int
    backward_flops: int
    moved_bytes: int
    """The inputs and outputs of its operators, in both passes."""
    saved_bytes: int
    """Activations saved for the backward pass. Each counts for the first module that saves it."""
    forward_s: float
    backward_s: float
    intensity: float
    """FLOPs for each byte."""
    bound: str
    """`compute` or `memory`: the side of the device's roofline that this intensity is on."""
    roofline_share: float
    """The least time that the roofline allows, over the time taken."""


@dataclass(frozen=True)
class Profile:
    device: str
    matmul_flops_per_s: float
    memory_bytes_per_s: float
    """These two, measured just now, make the roofline."""
    modules: list[ModuleProfile]
