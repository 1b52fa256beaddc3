"""Specs of weights: each tensor of a Hugging Face model, and the matmuls that use them."""

import math
from itertools import groupby
from typing import Literal, NamedTuple

Role = Literal[
    "embedding", "norm", "matrix", "bias", "router", "expert", "lora_a", "lora_b", "token_rows"
]

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
"""The suffix by which PEFT names the trained rows of a frozen embedding."""


def largest_part(size: int, ranks: int) -> int:
    """What the fullest rank holds when `size` things are split over `ranks`."""
    return -(-size // ranks)


class Projection(NamedTuple):
    """Output features that have one purpose, such as the keys.

    Neighbouring projections with the same `module` are one fused tensor, as in Phi-3's `qkv_proj`.
    """

    module: str
    features: int
    heads: int | None = None
    """Tensor parallelism keeps a head whole, and replicates it if there are more ranks."""

    def on_rank(self, tp: int) -> int:
        """The features on the fullest of `tp` tensor-parallel ranks."""
        units = self.heads or self.features
        return units and largest_part(units, tp) * (self.features // units)


class ParamSpec(NamedTuple):
    """One tensor, with the name and shape that it has in the model's safetensors files."""

    name: str
    shape: tuple[int, ...]
    role: Role
    tp_dim: int | None = None
    """The dimension that tensor parallelism splits, or None if it does not split this tensor."""
    projections: tuple[Projection, ...] = ()
    """What its rows are, if it belongs to a linear layer."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.removesuffix(TOKEN_ROWS if self.role == "token_rows" else ".weight")

    @property
    def is_adapter(self) -> bool:
        return self.role in ("lora_a", "lora_b", "token_rows")

    def lora(self, rank: int) -> tuple["ParamSpec", "ParamSpec"]:
        """For a matrix (outputs, inputs): PEFT's A (rank, inputs) and B (outputs, rank)."""
        (outputs, inputs), dim = self.shape, self.tp_dim
        a = ParamSpec(f"{self.module}.lora_A.weight", (rank, inputs), "lora_a", dim or None)
        b = ParamSpec(f"{self.module}.lora_B.weight", (outputs, rank), "lora_b")
        return a, b._replace(tp_dim=0, projections=self.projections) if dim == 0 else b

    def token_rows(self, count: int) -> "ParamSpec":
        """For an embedding: the (count, hidden) rows that train while the others are frozen."""
        return ParamSpec(self.module + TOKEN_ROWS, (count, self.shape[1]), "token_rows")


class LinearSpec(NamedTuple):
    """One matmul: linear modules that share their input, merged along their outputs."""

    projections: tuple[Projection, ...]
    in_features: int
    tp_dim: Literal[0, 1] | None
    """0 for a column-parallel layer, 1 for a row-parallel one, and None for neither."""
    bias: bool = False
    role: Literal["matrix", "router", "expert"] = "matrix"
    experts: int = 0
    """How many routed experts have such a matrix."""
    top_k: int = 1
    """How many of those a token goes through."""

    @property
    def out_features(self) -> int:
        return sum(each.features for each in self.projections)

    @property
    def size(self) -> int:
        """Of the merged matrix, for one expert if there are several."""
        return self.out_features * self.in_features

    @property
    def modules(self) -> dict[str, int]:
        """The output features of each module, by name."""
        return {name: sum(x.features for x in some) for name, some in self._by_module()}

    def on_rank(self, tp: int) -> "LinearSpec":
        """The part of it on the fullest of `tp` tensor-parallel ranks."""
        if self.tp_dim == 1:
            return self._replace(in_features=largest_part(self.in_features, tp))
        if self.tp_dim is None:
            return self
        own = tuple(each._replace(features=each.on_rank(tp)) for each in self.projections)
        return self._replace(projections=own)

    def weights(self, prefix: str) -> list[ParamSpec]:
        """The (outputs, inputs) matrix of each module under `prefix`, expert after expert."""
        paths = [f"{prefix}.experts.{n}" for n in range(self.experts)] or [prefix]
        sizes, common = self.modules, (self.role, self.tp_dim)
        return [
            ParamSpec(f"{path}.{name}.weight", (sizes[name], self.in_features), *common, some)
            for path in paths
            for name, some in self._by_module()
        ]

    def biases(self, prefix: str) -> list[ParamSpec]:
        tp_dim = 0 if self.tp_dim == 0 else None
        return [
            ParamSpec(f"{each.module}.bias", each.shape[:1], "bias", tp_dim, each.projections)
            for each in (self.weights(prefix) if self.bias else ())
        ]

    def _by_module(self) -> list[tuple[str, tuple[Projection, ...]]]:
        return [(name, (*some,)) for name, some in groupby(self.projections, lambda x: x.module)]


def norm_weight(module: str, width: int) -> ParamSpec:
    return ParamSpec(f"{module}.weight", (width,), "norm")
