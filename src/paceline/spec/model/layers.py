"""Specs of layers. A decoder layer is a token mixer and a feed-forward layer, each after a norm.

Each kind lists its matmuls and norms, and says which layouts it cannot take. The model, sharding,
LoRA, the planner and the KV cache all read these. They are tuples, which the planner hashes fast.
"""

from collections.abc import Iterator
from typing import NamedTuple

from paceline.spec.cluster.layout import Layout
from paceline.spec.model.params import LinearSpec, ParamSpec, Projection, largest_part, norm_weight

PAGE_TOKENS = 16
"""The tokens in one page of the KV cache."""


class AttentionSpec(NamedTuple):
    """Grouped-query attention with RoPE."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    """How many tokens a token sees, itself included, or None for all before it."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    softmax_scale: float | None = None
    """By default `head_dim ** -0.5`."""
    qkv_modules: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    module: str = "self_attn"

    @property
    def score_channels(self) -> int:
        """The channels of one head's keys and values together."""
        return 2 * self.head_dim

    def linears(self, hidden: int) -> dict[str, LinearSpec]:
        counts = zip(self.qkv_modules, (self.heads, self.kv_heads, self.kv_heads), strict=True)
        qkv = tuple(Projection(name, heads * self.head_dim, heads) for name, heads in counts)
        out = (Projection("o_proj", hidden),)
        return {
            "qkv": LinearSpec(qkv, hidden, 0, self.qkv_bias),
            "out": LinearSpec(out, self.heads * self.head_dim, 1, self.output_bias),
        }

    def norms(self) -> dict[str, int]:
        """The width of each norm inside it, by its module's name."""
        return dict.fromkeys(("q_norm", "k_norm") if self.qk_norm else (), self.head_dim)

    def cache(self, tp: int) -> tuple[int, ...]:
        """The shape of what one rank caches for a token: (K and V, KV heads, head_dim)."""
        return 2, largest_part(self.kv_heads, tp), self.head_dim


class LatentAttentionSpec(NamedTuple):
    """Multi-head latent attention (MLA). Only the planner implements it."""

    heads: int
    kv_heads: int
    head_dim: int
    q_rank: int
    """0 if the queries are projected directly."""
    kv_rank: int
    rope_dim: int
    """The channels that queries and keys have on top of `head_dim`."""
    window: int | None = None
    module: str = "self_attn"

    @property
    def score_channels(self) -> int:
        return 2 * self.head_dim + self.rope_dim

    def linears(self, hidden: int) -> dict[str, LinearSpec]:
        heads, cached = self.heads, self.kv_rank + self.rope_dim
        down = (Projection("q_a_proj", self.q_rank), Projection("kv_a_proj", cached))
        q = Projection("q_proj", heads * (self.head_dim + self.rope_dim), heads)
        kv = tuple(Projection(x, heads * self.head_dim, heads) for x in ("k_proj", "v_proj"))
        return {
            "latent": LinearSpec(down, hidden, None),
            "q": LinearSpec((q,), self.q_rank or hidden, 0),
            "kv": LinearSpec(kv, self.kv_rank, 0),
            "out": LinearSpec((Projection("o_proj", hidden),), heads * self.head_dim, 1),
        }

    def norms(self) -> dict[str, int]:
        return {"q_a_layernorm": self.q_rank, "kv_a_layernorm": self.kv_rank}

    def cache(self, tp: int) -> tuple[int, ...]:
        return (self.kv_rank + self.rope_dim,)


class MlpSpec(NamedTuple):
    """A dense feed-forward layer: SwiGLU if it is `gated`."""

    width: int
    bias: bool = False
    gated: bool = True
    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    module: str = "mlp"

    def linears(self, hidden: int) -> dict[str, LinearSpec]:
        up = tuple(Projection(name, self.width) for name in self.modules[not self.gated : 2])
        return {
            "up": LinearSpec(up, hidden, 0, self.bias),
            "down": LinearSpec((Projection(self.modules[2], hidden),), self.width, 1, self.bias),
        }


class MoeSpec(NamedTuple):
    """A mixture of experts, of which a router gives each token `top_k`."""

    experts: int
    top_k: int
    expert: MlpSpec
    renormalize: bool = True
    """Whether the chosen experts' probabilities are scaled to sum to 1."""
    shared: MlpSpec | None = None
    """The experts that every token goes through, as one layer. Only the planner implements it."""
    module: str = "mlp"

    def linears(self, hidden: int) -> dict[str, LinearSpec]:
        linears = self.shared.linears(hidden) if self.shared else {}
        linears["router"] = LinearSpec(
            (Projection("gate", self.experts),), hidden, None, role="router"
        )
        for name, each in self.expert.linears(hidden).items():
            linears[f"expert_{name}"] = each._replace(
                tp_dim=None, role="expert", experts=self.experts, top_k=self.top_k
            )
        return linears


MixerSpec = AttentionSpec | LatentAttentionSpec


class LayerSpec(NamedTuple):
    mixer: MixerSpec
    ffn: MlpSpec | MoeSpec
    residual_scale: float = 1.0
    """What the outputs of both are multiplied by, before they join the residual stream."""
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")

    @property
    def moe(self) -> MoeSpec | None:
        return self.ffn if isinstance(self.ffn, MoeSpec) else None

    @property
    def dense_mlp(self) -> MlpSpec | None:
        """The feed-forward layer that every token goes through, if there is one."""
        return self.ffn.shared if isinstance(self.ffn, MoeSpec) else self.ffn

    def linears(self, hidden: int, tp: int = 1) -> dict[str, LinearSpec]:
        """Its matmuls in the order that they run, on the fullest of `tp` ranks."""
        whole = self.mixer.linears(hidden) | self.ffn.linears(hidden)
        return {name: each.on_rank(tp) for name, each in whole.items()}

    def params(self, prefix: str, hidden: int) -> Iterator[ParamSpec]:
        yield from (norm_weight(f"{prefix}.{name}", hidden) for name in self.norms)
        for name, width in self.mixer.norms().items():
            yield norm_weight(f"{prefix}.{self.mixer.module}.{name}", width)
        for part in (self.mixer, self.ffn):
            for linear in part.linears(hidden).values():
                yield from linear.weights(f"{prefix}.{part.module}")
                yield from linear.biases(f"{prefix}.{part.module}")

    def obstacle(self, layout: Layout) -> str | None:
        """Why this layer cannot be split by `layout`, if it cannot."""
        heads, kv_heads, tp = self.mixer.heads, self.mixer.kv_heads, layout.tp
        if heads % layout.token_ranks:
            split = " x ".join(name for name in ("tp", "cp") if getattr(layout, name) > 1)
            return f"{split} must divide the model's {heads} attention heads"
        if kv_heads % tp and tp % kv_heads:
            return f"tp must divide the model's {kv_heads} KV heads, or be a multiple of that"
        if self.dense_mlp and tp > self.dense_mlp.width:
            return "tp is larger than the feed-forward layer"
        if self.moe and self.moe.experts % layout.ep:
            return f"ep must divide the model's {self.moe.experts} experts"
        return None
