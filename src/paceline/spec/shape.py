"""The sizes of a transformer: all that its cost depends on."""

from dataclasses import dataclass

MAX_LAYERS = 10_000

PAGE_TOKENS = 16
"""In a page of the KV cache."""


@dataclass(frozen=True)
class ExpertShape:
    count: int
    top_k: int
    width: int
    """Each expert's intermediate size."""
    layers: tuple[int, ...]
    """The layers that have experts. The others have a plain feed-forward layer."""
    shared_width: int = 0
    """The intermediate size of the experts that every token takes, together."""
    renormalize: bool = True
    """Whether the chosen experts' probabilities are scaled to sum to 1."""
    balance_weight: float = 0.0
    module_name: str = "mlp"
    projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """What the weight files call the gate, up and down projections."""


@dataclass(frozen=True)
class LatentShape:
    """Multi-head latent attention: queries, keys and values are made from narrow projections."""

    q_rank: int
    """0 if queries are projected directly."""
    kv_rank: int
    rope_dim: int
    """Channels that queries and keys have on top of `head_dim`."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """For each layer, how many tokens a token sees, itself included; None for all before it."""
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gated: bool = True
    experts: ExpertShape | None = None
    latent: LatentShape | None = None

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @property
    def adaptable(self) -> tuple[str, ...]:
        """The layers that can take LoRA. PEFT has no adapter of that kind for an expert."""
        attention = ("q_proj", "k_proj", "v_proj", "o_proj")
        return attention if self.experts else (*attention, "gate_proj", "up_proj", "down_proj")
