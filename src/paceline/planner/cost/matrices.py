"""The weights of a model, as the matrices that tokens are multiplied by."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from paceline.spec.any_config import ForeignShape
from paceline.spec.settings.sections import LoraSettings
from paceline.spec.shape import Shape

_NEAR, _MOST_PERCENT = 0.02, 10_000


class Matrix(NamedTuple):
    """One or more linear layers that share their input, on one tensor-parallel rank."""

    parts: dict[str, int]
    """The outputs of each."""
    inputs: int
    has_bias: bool = False
    experts: int = 0
    """How many of them there are, if they are routed experts."""
    uses: int = 1
    """How many of those a token goes through."""

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())

    @property
    def size(self) -> int:
        return self.outputs * self.inputs

    def adapted(self, shape: Shape, lora: LoraSettings) -> list[int]:
        """The outputs of the parts that have an adapter."""
        targets = (lora.targets or shape.adaptable) if lora.rank and not self.experts else ()
        return [outputs for name, outputs in self.parts.items() if name in targets]

    def adapter_size(self, shape: Shape, lora: LoraSettings) -> int:
        return sum(lora.rank * (self.inputs + each) for each in self.adapted(shape, lora))


class Weights(NamedTuple):
    """Numbers of parameters."""

    dense: int = 0
    routed: int = 0
    """In routed experts."""
    adapters: int = 0


def part(size: int, ranks: int) -> int:
    """The largest rank's."""
    return -(-size // ranks)


def block_matrices(shape: Shape, has_experts: bool, tp: int = 1) -> dict[str, Matrix]:
    hidden, heads = shape.hidden_size, part(shape.n_heads, tp)
    queries, keys = heads * shape.head_dim, part(shape.n_kv_heads, tp) * shape.head_dim
    if latent := shape.latent:
        narrow = {"q_a_proj": latent.q_rank, "kv_a_proj": latent.kv_rank + latent.rope_dim}
        matrices = {
            "latent": Matrix(narrow, hidden),
            "q": Matrix({"q_proj": queries + heads * latent.rope_dim}, latent.q_rank or hidden),
            "kv": Matrix({"k_proj": queries, "v_proj": queries}, latent.kv_rank),
        }
    else:
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        matrices = {"qkv": Matrix(parts, hidden, shape.qkv_bias)}
    matrices["out"] = Matrix({"o_proj": hidden}, queries, shape.output_bias)

    def feed_forward(prefix: str, width: int, experts: int = 0, uses: int = 1) -> None:
        inward = dict.fromkeys(("gate_proj", "up_proj") if shape.gated else ("up_proj",), width)
        more = (shape.mlp_bias, experts, uses)
        matrices[f"{prefix}up"] = Matrix(inward, hidden, *more)
        matrices[f"{prefix}down"] = Matrix({"down_proj": hidden}, width, *more)

    experts = shape.experts if has_experts else None
    if width := experts.shared_width if experts else shape.intermediate_size:
        feed_forward("", part(width, tp))
    if experts:
        matrices["router"] = Matrix({"router": experts.count}, hidden)
        feed_forward("expert_", experts.width, experts.count, experts.top_k)
    return matrices


def block_weights(
    shape: Shape, has_experts: bool, lora: LoraSettings, tp: int = 1, ep: int = 1
) -> Weights:
    matrices = block_matrices(shape, has_experts, tp).values()
    norms = 2 * shape.hidden_size + 2 * shape.head_dim * shape.qk_norm
    norms += shape.latent.q_rank + shape.latent.kv_rank if shape.latent else 0
    return Weights(
        norms + sum(m.size + m.outputs * m.has_bias for m in matrices if not m.experts),
        sum(m.size * m.experts // ep for m in matrices),
        sum(m.adapter_size(shape, lora) for m in matrices),
    )


def table_weights(shape: Shape, tp: int = 1) -> int:
    """Of the embedding, or of the output layer."""
    return part(shape.vocab_size, tp) * shape.hidden_size


def with_parameters(shape: ForeignShape, count: int) -> ForeignShape:
    """A config does not say what kinds of layer there are, so their widths are fitted to this."""

    def scaled(percent: int) -> ForeignShape:
        def times(size: int) -> int:
            return max(size * percent // 100, 1)

        experts = shape.experts and replace(shape.experts, width=times(shape.experts.width))
        inner, head_dim = times(shape.intermediate_size), min(times(shape.head_dim), shape.head_dim)
        return replace(shape, intermediate_size=inner, head_dim=head_dim, experts=experts)

    percent = bisect_left(range(_MOST_PERCENT), count, key=lambda x: count_parameters(scaled(x)))
    is_near = abs(count_parameters(shape) / count - 1) < _NEAR
    return replace(shape if is_near else scaled(percent), parameters=count)


def count_parameters(shape: Shape) -> int:
    if isinstance(shape, ForeignShape) and shape.parameters:
        return shape.parameters
    layers = range(shape.n_layers)
    blocks = sum(sum(block_weights(shape, shape.has_experts(n), LoraSettings())) for n in layers)
    return blocks + (2 - shape.tied_embeddings) * table_weights(shape) + shape.hidden_size
