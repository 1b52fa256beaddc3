"""The traits in which training frameworks differ. The defaults are for an unknown one."""

from dataclasses import dataclass
from typing import Literal

Traffic = Literal["data", "tensor", "pipeline", "context", "expert"]


@dataclass(frozen=True)
class Framework:
    name: str
    fused: bool = True
    """Whether norms, RoPE and activations are one kernel each, even when not compiled."""
    attention: Literal["early", "flash2", "own"] = "flash2"
    """Its FlashAttention kernel: from before version 2, version 2, or the device's own."""
    graphs: bool = False
    """Layers are replayed from captured graphs, so the host seldom holds the device up."""
    overlaps: tuple[Traffic, ...] = ("data", "pipeline")
    """The traffic that overlaps with compute. Overlapped context parallelism is ring attention;
    otherwise it is Ulysses' all-to-all."""
    zero_stages: tuple[int, ...] = (1, 3)
    """The ZeRO stages that a search may choose from."""
    has_zero_bubble: bool = False
    gradient_bytes: int = 4
    """2 for 16-bit gradients, 4 for fp32, and 6 for both. Training in fp16 always takes 2."""
    master_is_weight: bool = False
    """Only fp32 weights are stored. They are cast as they are gathered or used."""
    logit_bytes: int = 6
    """Bytes held for each logit at the peak of the loss; 0 if it works in chunks."""
    regathers: bool = True
    """Under sequence parallelism a layer keeps its part of the tokens, and gathers them again."""
    own_backward: bool = False
    """Custom backward passes save only their inputs, and recompute the activation."""
    dispatches_by_node: bool = False
    """A token goes to a node once, however many of its experts are there, as in DeepEP."""
    recomputes: Literal["parts", "blocks"] | None = None
    """What it can choose to recompute in each layer. If None, `selective_keeps` applies."""
    selective_keeps: float = 0.5
    """The share of a block's activations that outlast selective recomputation. At 1, or without
    flash attention, only attention is recomputed."""
    balances_stages: bool = False
    """The output layer counts when pipeline stages are cut."""
    waits_for_peers: bool = False
    """In a pipeline, the host spends time in every layer on each tensor-parallel peer."""
