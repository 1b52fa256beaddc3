"""The constants that no datasheet gives. `benchmarks/fit_planner.py` fits them to measured runs.

The values here are where the fit starts, and what it keeps for want of evidence.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class TimeConstants:
    matmul_share: float = 1.0
    """Of the device's sustained rate, in a model's matmuls."""
    fp8_share: float = 0.9
    """The same in 8 bits, as a share of that."""
    grouped_share: float = 0.7
    """The same for experts, whose loads are uneven."""
    attention_share: float = 0.8
    """Of the sustained rate, in a flash attention kernel that suits the device."""
    unsuited_attention_share: float = 0.5
    """The same for FlashAttention-2 on a later device."""
    early_attention_share: float = 0.7
    """Of either, in the kernels from before FlashAttention-2."""
    softmax_flops: float = 100.0
    """The matmul operations that take as long as the rest of the work on one attention score."""
    idle_wave: float = 0.3
    """The share of a wave of tiles that a matmul loses in filling the device and draining it."""
    bandwidth_share: float = 0.8
    """Of the peak memory bandwidth."""
    unhidden_share: float = 0.3
    """Of the shorter of an operator's compute and memory times, which the longer does not hide."""
    unfused_factor: float = 2.5
    """How many times the bytes and launches of a fused operator its separate steps take."""
    kernel_us: float = 5.0
    """For a kernel to start and drain."""
    launch_us: float = 80.0
    """The host's time for one operator, in Python, autograd and the driver."""
    graph_share: float = 0.4
    """Of that, when layers are compiled or captured."""
    routing_us: float = 2000.0
    """The host's time in each pass through a layer of experts, whose shapes it has to wait for."""
    peer_us: float = 2500.0
    """For each peer and layer, in a framework that `waits_for_peers`."""
    network_share: float = 0.7
    """Of the wire's rate, that collectives reach between nodes."""
    link_latency_us: float = 4.0
    network_latency_us: float = 20.0
    contention: float = 0.25
    """The share of overlapped traffic's time by which it slows the compute beside it."""
    jitter: float = 0.01
    """What each doubling of the devices adds to a step, since all wait for the slowest."""
    stage_jitter: float = 0.03
    """What a pipeline adds to a pass, since each delay in one stage holds up its neighbours."""
    step_overhead_ms: float = 10.0
    """Fetching data, taking norms and logging."""


@dataclass(frozen=True)
class MemoryConstants:
    slack: float = 0.15
    """What the allocator holds on top of the activations and buffers, as a share of them."""
    gathered_copies: float = 4.0
    """Of a micro-batch's hidden states, which it also holds while `tp` collectives are queued."""
    stuck_share: float = 0.5
    """Of those two, what it cannot free when memory runs short, since its blocks are part used."""
    workspace_gib: float = 0.3
    """Allocated by matmul and attention libraries."""
    driver_gib: float = 3.0
    """Outside the allocator: the driver's context, kernels and communication buffers."""


@dataclass(frozen=True)
class Accuracy:
    """Relative errors on runs from sources that were left out of the fit."""

    time_median: float = 0.1
    time_p90: float = 0.3
    memory_median: float = 0.1


@dataclass(frozen=True)
class Constants:
    time: TimeConstants
    memory: MemoryConstants
    accuracy: Accuracy
