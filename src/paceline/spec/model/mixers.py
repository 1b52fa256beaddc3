"""Specs of the layers that mix tokens: attention, latent attention and Gated DeltaNet.

Each lists its matmuls and its other tensors, says what the engine caches for it, and says which
layouts it cannot take.
"""

from typing import Literal, NamedTuple

from paceline.spec.cluster.layout import Layout
from paceline.spec.model.params import (
    LinearSpec,
    ParamSpec,
    Projection,
    largest_part,
    norm_weight,
    vector,
)

PAGE_TOKENS = 16
"""The tokens in one page of the KV cache."""

FULL, SLIDING = "full_attention", "sliding_attention"
"""The layer types of transformers, by which a model's RoPE settings are keyed."""


def visible_pairs(length: int, window: int | None) -> int:
    """The pairs of a query and a key in causal attention over one document."""
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach


class AttentionSpec(NamedTuple):
    """Grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    """How many tokens a token sees, itself included, or None for all before it."""
    rope: str | None = FULL
    """Its key in the model's `ropes`, or None if it has no positions."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    """Whether queries and keys go through RMSNorm, head by head or with all heads as one."""
    v_norm: bool = False
    """Whether each head's values go through an RMSNorm that has no weight."""
    k_as_v: bool = False
    """Whether the keys' projection gives the values too."""
    kv_sharing: Literal["store", "reuse"] | None = None
    """A layer that reuses takes the keys and values of the storing layer that has its window."""
    output_gate: bool = False
    """Whether `q_proj` has a sigmoid gate for each head's output, after that head's query."""
    sinks: bool = False
    """Whether each head has a learned logit that takes a share of its softmax."""
    softmax_scale: float | None = None
    """By default `head_dim ** -0.5`."""
    qkv_modules: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    module: str = "self_attn"

    @property
    def score_channels(self) -> int:
        """The channels of one head's keys and values together."""
        return 2 * self.head_dim

    @property
    def attention_heads(self) -> tuple[int, int, int]:
        """What the attention kernel is given in training: (heads, KV heads, head_dim)."""
        return self.heads, self.kv_heads, self.head_dim

    def flops(self, length: int) -> int:
        """The forward FLOPs for one document, apart from those of its matmuls with weights."""
        return 2 * self.heads * self.score_channels * visible_pairs(length, self.window)

    def linears(self, hidden: int) -> dict[str, LinearSpec]:
        (q, *kv), width = self.qkv_modules, self.head_dim
        kv = [] if self.kv_sharing == "reuse" else kv[: 2 - self.k_as_v]
        qkv = (
            Projection(q, self.heads * width * (1 + self.output_gate), self.heads),
            *(Projection(name, self.kv_heads * width, self.kv_heads) for name in kv),
        )
        out = LinearSpec.plain("o_proj", self.heads * width, hidden, 1)
        return {
            "qkv": LinearSpec(qkv, hidden, 0, self.qkv_bias),
            "out": out._replace(bias=self.output_bias),
        }

    def others(self, prefix: str) -> dict[str, ParamSpec]:
        """Its tensors outside the matmuls, by their role in it."""
        params, width = {}, self.head_dim
        counts = {"q_norm": self.heads}
        counts |= {} if self.kv_sharing == "reuse" else {"k_norm": self.kv_heads}
        for name, heads in counts.items():
            if self.qk_norm == "head":
                params[name] = norm_weight(f"{prefix}.{name}", width)
            elif self.qk_norm:
                params[name] = vector(f"{prefix}.{name}.weight", heads * width, heads=heads)
        if self.sinks:
            params["sinks"] = vector(f"{prefix}.sinks", self.heads, 0, self.heads)
        return params

    def cache(self, tp: int) -> tuple[int, ...]:
        """The shape of what one rank caches for a token: (K and V, KV heads, head_dim)."""
        return 2 * (self.kv_sharing != "reuse"), largest_part(self.kv_heads, tp), self.head_dim

    def obstacle(self, layout: Layout) -> str | None:
        kv_heads, tp = self.kv_heads, layout.tp
        if reason := _unless_divided(self.heads, "attention heads", layout):
            return reason
        if kv_heads % tp and tp % kv_heads:
            return f"tp must divide the model's {kv_heads} KV heads, or be a multiple of that"
        if self.kv_sharing and layout.pp > 1:
            return "pp would part layers that share their keys and values"
        return None


class LatentAttentionSpec(NamedTuple):
    """Multi-head latent attention (MLA), whose keys and values come from one small vector."""

    heads: int
    head_dim: int
    """The channels of a head's queries and keys that have no positions."""
    rope_dim: int
    """The channels that they have on top of those. All heads share that part of the key."""
    v_dim: int
    q_rank: int
    """0 if the queries are projected directly."""
    kv_rank: int
    bias: bool = False
    softmax_scale: float | None = None
    """By default `(head_dim + rope_dim) ** -0.5`."""
    interleaved_rope: bool = False
    """Whether RoPE pairs neighbouring channels."""
    window: int | None = None
    module: str = "self_attn"

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def score_channels(self) -> int:
        return self.head_dim + self.rope_dim + self.v_dim

    @property
    def attention_heads(self) -> tuple[int, int, int]:
        return self.heads, self.heads, max(self.head_dim + self.rope_dim, self.v_dim)

    def flops(self, length: int) -> int:
        return 2 * self.heads * self.score_channels * visible_pairs(length, self.window)

    def linears(self, hidden: int) -> dict[str, LinearSpec]:
        heads, cached = self.heads, Projection("kv_a_proj_with_mqa", self.kv_rank + self.rope_dim)
        down = (Projection("q_a_proj", self.q_rank), cached) if self.q_rank else (cached,)
        name, q_width = "q_b_proj" if self.q_rank else "q_proj", self.head_dim + self.rope_dim
        kv = Projection("kv_b_proj", heads * (self.head_dim + self.v_dim), heads)
        out = LinearSpec.plain("o_proj", heads * self.v_dim, hidden, 1)
        return {
            "latent": LinearSpec(down, hidden, None, self.bias),
            "q": LinearSpec((Projection(name, heads * q_width, heads),), self.q_rank or hidden, 0),
            "kv": LinearSpec((kv,), self.kv_rank, 0),
            "out": out._replace(bias=self.bias),
        }

    def others(self, prefix: str) -> dict[str, ParamSpec]:
        ranks = {"q": self.q_rank, "kv": self.kv_rank}
        return {x: norm_weight(f"{prefix}.{x}_a_layernorm", n) for x, n in ranks.items() if n}

    def cache(self, tp: int) -> tuple[int, ...]:
        """The latent vector and the key's rotated part, which serve as one head's K and V."""
        return 1, 1, self.kv_rank + self.rope_dim

    def obstacle(self, layout: Layout) -> str | None:
        return _unless_divided(self.heads, "attention heads", layout)


class GatedDeltaSpec(NamedTuple):
    """Gated DeltaNet (arXiv 2412.06464): a short convolution, and a recurrent state per head."""

    heads: int
    """The heads of its queries and keys."""
    head_dim: int
    v_heads: int
    v_dim: int
    conv_width: int
    is_interleaved: bool = False
    """Whether its projections are stored key head by key head, as in Qwen3-Next."""
    module: str = "linear_attn"

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def score_channels(self) -> int:
        """The channels of one key head and its values together."""
        return self.head_dim + self.v_dim * self.v_heads // self.heads

    @property
    def attention_heads(self) -> None:
        return None

    @property
    def window(self) -> None:
        return None

    def flops(self, length: int) -> int:
        """Each token reads its head's state twice, and writes it once."""
        return 6 * self.v_heads * self.head_dim * self.v_dim * length

    def linears(self, hidden: int) -> dict[str, LinearSpec]:
        heads, values = self.heads, self.v_heads * self.v_dim
        qkvz = (*self._qkv("in_proj_qkv"), Projection("in_proj_z", values, heads))
        gates = tuple(Projection(f"in_proj_{name}", self.v_heads, heads) for name in "ba")
        if self.is_interleaved:
            qkvz = (Projection("in_proj_qkvz", sum(each.features for each in qkvz), heads),)
            gates = (Projection("in_proj_ba", 2 * self.v_heads, heads),)
        return {
            "qkv": LinearSpec(qkvz, hidden, 0),
            "gates": LinearSpec(gates, hidden, 0, role="gate"),
            "out": LinearSpec.plain("out_proj", values, hidden, 1),
        }

    def others(self, prefix: str) -> dict[str, ParamSpec]:
        qkv = self._qkv("conv1d")
        shape = sum(each.features for each in qkv), 1, self.conv_width
        a_log = vector(f"{prefix}.A_log", self.v_heads, heads=self.heads)
        return {
            "conv": ParamSpec(f"{prefix}.conv1d.weight", shape, "vector", 0, qkv),
            "a_log": a_log._replace(init="log_decay"),
            "dt_bias": vector(f"{prefix}.dt_bias", self.v_heads, heads=self.heads),
            "norm": norm_weight(f"{prefix}.norm", self.v_dim),
        }

    def state(self, tp: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What one rank keeps for a sequence: the convolution's last inputs, and the state."""
        channels = sum(each.on_rank(tp) for each in self._qkv(""))
        heads = largest_part(self.v_heads, tp)
        return (self.conv_width - 1, channels), (heads, self.head_dim, self.v_dim)

    def obstacle(self, layout: Layout) -> str | None:
        return _unless_divided(self.heads, "linear attention heads", layout)

    def _qkv(self, module: str) -> tuple[Projection, ...]:
        sizes = *[self.heads * self.head_dim] * 2, self.v_heads * self.v_dim
        return tuple(Projection(module, size, self.heads) for size in sizes)


MixerSpec = AttentionSpec | LatentAttentionSpec | GatedDeltaSpec


def _unless_divided(heads: int, what: str, layout: Layout) -> str | None:
    split = " x ".join(name for name in ("tp", "cp") if getattr(layout, name) > 1)
    return f"{split} must divide the model's {heads} {what}" if heads % layout.token_ranks else None
