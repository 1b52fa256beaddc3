"""The results of a rehearsal. Importing this does not load torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OperatorProfile:
    """All of a step's calls of one operator that fall in one part."""

    name: str
    part: str
    """`matmul`, `attention` or `other`."""
    launches: int
    seconds: float


@dataclass(frozen=True)
class StepProfile:
    """One rank's step, counted on fake tensors and priced at the device's rates, not timed."""

    model: str
    device: str
    layout: str
    rank: int
    tokens: int
    """The step's tokens on all ranks, without padding."""
    micro_batches: int
    recompute: str
    cuda_graphs: bool
    attention: str
    """The kernels that it runs on, unless FlashAttention 4 or 3 is installed there."""
    launches: int
    """Kernels and copies, inside a graph or not. An operator of a library counts as one."""
    host_launches: int
    """The launches outside a graph, plus one for each replay."""
    syncs: int
    """The times that the host waits for the device."""
    matmul_s: float
    """The time in matmuls whose three sizes all exceed 64."""
    attention_s: float
    other_s: float
    """The time in all else, including the update. Collectives and host copies count as 0."""
    flops_per_s: float
    bytes_per_s: float
    """An operator takes the longer of its FLOPs and its bytes at these two rates."""
    peak_memory_gib: float
    """The peak of the live tensors, with attention's workspace."""
    host_memory_gib: float
    """The pinned memory for what is offloaded."""
    device_memory_gib: float
    fits: bool
    """Whether the peak leaves room for the driver and the libraries."""
    operators: list[OperatorProfile]
    """The longest first."""
