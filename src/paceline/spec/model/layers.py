"""The spec of a decoder layer: a token mixer and a feed-forward layer, each between norms.

The model, sharding, LoRA, the planner and the KV cache all read these specs. They are tuples,
which the planner hashes fast.
"""

from collections.abc import Iterator
from typing import NamedTuple

from paceline.spec.cluster.layout import Layout
from paceline.spec.model.feed_forward import MlpSpec, MoeSpec
from paceline.spec.model.mixers import MixerSpec
from paceline.spec.model.params import LinearSpec, ParamSpec, join, norm_weight


class PerLayerInputSpec(NamedTuple):
    """Gemma 4's last part of a layer, which gates an embedding of the token for that layer."""

    width: int
    module: str = ""

    def linears(self, hidden: int) -> dict[str, LinearSpec]:
        return {
            "input_gate": LinearSpec.plain("per_layer_input_gate", hidden, self.width),
            "input_projection": LinearSpec.plain("per_layer_projection", self.width, hidden),
        }


class LayerSpec(NamedTuple):
    mixer: MixerSpec
    ffn: MlpSpec | MoeSpec
    residual_scale: float = 1.0
    """What the outputs of both are multiplied by, before they join the residual stream."""
    norms: tuple[str | None, str | None] = ("input_layernorm", "post_attention_layernorm")
    """The names of the norms before the mixer and before the feed-forward layer."""
    post_norms: tuple[str | None, str | None] = (None, None)
    """The names of the norms of their outputs."""
    per_layer_input: PerLayerInputSpec | None = None
    has_output_scale: bool = False
    """Whether a stored scalar multiplies the residual stream after this layer."""

    @property
    def moe(self) -> MoeSpec | None:
        return self.ffn if isinstance(self.ffn, MoeSpec) else None

    @property
    def dense_mlp(self) -> MlpSpec | None:
        return self.ffn if isinstance(self.ffn, MlpSpec) else None

    @property
    def parts(self) -> list[MixerSpec | MlpSpec | MoeSpec | PerLayerInputSpec]:
        return [self.mixer, self.ffn, *filter(None, [self.per_layer_input])]

    def linears(self, hidden: int, tp: int = 1) -> dict[str, LinearSpec]:
        """Its matmuls in the order that they run, on the fullest of `tp` ranks."""
        return {
            name: x.on_rank(tp) for part in self.parts for name, x in part.linears(hidden).items()
        }

    def others(self, prefix: str, hidden: int) -> dict[str, ParamSpec]:
        """The tensors of the layer itself, outside its parts, by their role in it."""
        roles = ("attention_norm", "mlp_norm", "attention_post_norm", "mlp_post_norm")
        names = dict(zip(roles, (*self.norms, *self.post_norms), strict=True))
        names |= {"input_norm": "post_per_layer_input_norm"} if self.per_layer_input else {}
        params = {role: norm_weight(f"{prefix}.{x}", hidden) for role, x in names.items() if x}
        if self.has_output_scale:
            params["output_scale"] = ParamSpec(f"{prefix}.layer_scalar", (1,), "buffer", init=1)
        return params

    def vectors(self, prefix: str, hidden: int) -> Iterator[ParamSpec]:
        """All of its tensors that belong to no matmul."""
        yield from self.others(prefix, hidden).values()
        yield from self.mixer.others(join(prefix, self.mixer.module)).values()
        yield from self.ffn.others(join(prefix, self.ffn.module), hidden).values()

    def params(self, prefix: str, hidden: int) -> Iterator[ParamSpec]:
        yield from self.vectors(prefix, hidden)
        for part in self.parts:
            for linear in part.linears(hidden).values():
                yield from linear.weights(join(prefix, part.module))
                yield from linear.biases(join(prefix, part.module))

    def obstacle(self, layout: Layout) -> str | None:
        """Why this layer cannot be split by `layout`, if it cannot."""
        if self.per_layer_input and layout.pp > 1:
            return "pp would part the layers from their per-layer embeddings"
        return self.mixer.obstacle(layout) or self.ffn.obstacle(layout)
