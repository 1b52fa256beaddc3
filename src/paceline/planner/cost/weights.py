"""Count a model's parameters, on one rank or in all."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from paceline.spec.model.feed_forward import MlpSpec
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.model import EXPERTS, ModelSpec
from paceline.spec.model.params import LinearSpec, largest_part
from paceline.spec.settings.sections import LoraSettings

_NEAR, _MOST_PERCENT = 0.02, 10_000


class Weights(NamedTuple):
    """Numbers of parameters."""

    dense: int = 0
    routed: int = 0
    """The parameters of routed experts."""
    adapters: int = 0


def adapted_outputs(linear: LinearSpec, spec: ModelSpec, lora: LoraSettings) -> list[int]:
    """The output features of each of this matmul's LoRA adapters. An expert has one for all."""
    targets = (lora.targets or spec.default_lora_targets) if lora.rank else ()
    if linear.experts:
        return [linear.out_features] * (EXPERTS in targets)
    if targets and not spec.is_native:  # whose modules have other names than the estimate's
        return [*linear.modules.values()] * (linear.role == "matrix")
    return [outputs for name, outputs in linear.modules.items() if name in targets]


def adapter_size(linear: LinearSpec, spec: ModelSpec, lora: LoraSettings) -> int:
    """The parameters of its adapters, for one expert if there are several."""
    return sum(lora.rank * (linear.in_features + x) for x in adapted_outputs(linear, spec, lora))


def block_weights(
    spec: ModelSpec, layer: LayerSpec, lora: LoraSettings, tp: int = 1, ep: int = 1
) -> Weights:
    linears, others = (
        layer.linears(spec.hidden_size, tp).values(),
        layer.vectors("", spec.hidden_size),
    )
    vectors = sum(x.size // (1 if x.tp_dim is None else tp) for x in others if x.role != "buffer")
    sizes = [(x.size + x.out_features * x.bias, x.experts // ep) for x in linears]
    return Weights(
        vectors + sum(size for x, (size, _) in zip(linears, sizes, strict=True) if not x.experts),
        sum(size * count for size, count in sizes),
        sum(adapter_size(x, spec, lora) * (x.experts // ep or 1) for x in linears),
    )


def per_layer_weights(spec: ModelSpec, tp: int = 1) -> int:
    """The parameters that make the layers' own inputs, which go with the embedding."""
    if spec.per_layer_inputs is None:
        return 0
    table, projection, norm = spec.per_layer_inputs
    return largest_part(table.shape[0], tp) * table.shape[1] + projection.size + norm.size


def table_weights(spec: ModelSpec, tp: int = 1) -> int:
    """The parameters of the embedding, or of the output layer."""
    return largest_part(spec.vocab_size, tp) * spec.hidden_size


def count_parameters(spec: ModelSpec) -> int:
    if spec.parameters:
        return spec.parameters
    blocks = sum(n * sum(block_weights(spec, x, LoraSettings())) for x, n in spec.kinds.items())
    tables = (2 - spec.tied_embeddings) * table_weights(spec) + per_layer_weights(spec)
    return blocks + tables + spec.hidden_size


def with_parameters(spec: ModelSpec, count: int) -> ModelSpec:
    """Scale the widths of an estimated spec's layers, so that it has about `count` parameters."""

    def scaled(percent: int) -> ModelSpec:
        kinds = {each: _scaled(each, percent) for each in spec.kinds}
        return replace(spec, layers=tuple(kinds[each] for each in spec.layers))

    percent = bisect_left(range(_MOST_PERCENT), count, key=lambda x: count_parameters(scaled(x)))
    is_near = abs(count_parameters(spec) / count - 1) < _NEAR
    return replace(spec if is_near else scaled(percent), parameters=count)


def _scaled(layer: LayerSpec, percent: int) -> LayerSpec:
    def wider(mlp: MlpSpec) -> MlpSpec:
        return mlp._replace(width=max(mlp.width * percent // 100, 1))

    ffn, head_dim = layer.ffn, max(layer.mixer.head_dim * min(percent, 100) // 100, 1)
    ffn = wider(ffn) if isinstance(ffn, MlpSpec) else ffn._replace(expert=wider(ffn.expert))
    return layer._replace(mixer=layer.mixer._replace(head_dim=head_dim), ffn=ffn)
