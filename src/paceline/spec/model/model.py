"""The spec of a whole model."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from paceline.spec.model.layers import LayerSpec, MoeSpec
from paceline.spec.model.params import EMBEDDING, FINAL_NORM, HEAD, ParamSpec, norm_weight
from paceline.spec.model.rope import Rope

MAX_LAYERS = 10_000


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """An embedding, a stack of decoder layers, a final norm and an output layer."""

    family: str
    """The `model_type` of its config."""
    implementation: Literal["paceline", "transformers"] | None
    """Whose modules run it, or None if it can only be planned. Only Paceline's specs are exact."""
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int = field(compare=False)
    tied_embeddings: bool = False
    rope: Rope | None = None
    norm_eps: float = 1e-6
    init_std: float = 0.02
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    balance_weight: float = 0.0
    """The weight of the experts' load-balancing loss."""
    pad_token_id: int | None = None
    """As in transformers, looking this token up sends no gradient to its embedding."""
    parameters: int | None = None
    """The count that transformers gives, where the layers' sizes are only estimates."""
    new_tokens: range = field(default=range(0), compare=False)
    """The token ids that this run adds."""
    notices: tuple[str, ...] = field(default=(), compare=False)
    """What the config asks for that training will not do."""

    @property
    def is_native(self) -> bool:
        return self.implementation == "paceline"

    @property
    def n_layers(self) -> int:
        return len(self.layers)

    @property
    def steady_positions(self) -> int:
        """The longest context in which RoPE's frequencies never change, so keys can be cached."""
        return self.rope.steady_positions if self.rope else self.max_positions

    @cached_property
    def kinds(self) -> Counter[LayerSpec]:
        """How many layers there are of each distinct spec."""
        return Counter(self.layers)

    @cached_property
    def heads(self) -> int:
        """The largest number of ranks over which every layer's heads can be split."""
        return math.gcd(*(each.mixer.heads for each in self.kinds))

    @cached_property
    def moe(self) -> MoeSpec | None:
        """The spec of its layers with experts, if it has any."""
        return next((each.moe for each in self.kinds if each.moe), None)

    @cached_property
    def is_gated(self) -> bool:
        return all(
            (x.ffn.expert if isinstance(x.ffn, MoeSpec) else x.ffn).gated for x in self.kinds
        )

    @cached_property
    def lora_targets(self) -> tuple[str, ...]:
        """The modules that can take LoRA. With experts that is attention's alone, as in PEFT."""
        parts = [x for each in self.kinds for x in (each.mixer, *[each.ffn] * (not self.moe))]
        linears = [x for part in parts for x in part.linears(self.hidden_size).values()]
        return tuple(dict.fromkeys(name for each in linears for name in each.modules))

    @property
    def embedding(self) -> ParamSpec:
        return ParamSpec(f"{EMBEDDING}.weight", (self.vocab_size, self.hidden_size), "embedding", 0)

    @property
    def head(self) -> ParamSpec:
        return (
            self.embedding
            if self.tied_embeddings
            else self.embedding._replace(name=f"{HEAD}.weight")
        )

    @cached_property
    def params(self) -> dict[str, ParamSpec]:
        """Every tensor of its files, by name."""
        params = [self.embedding, norm_weight(FINAL_NORM, self.hidden_size), self.head]
        for number, layer in enumerate(self.layers):
            params += layer.params(layer_prefix(number), self.hidden_size)
        return {each.name: each for each in params}


def layer_prefix(number: int) -> str:
    return f"model.layers.{number}"
