"""Count a model's parameters, on one rank or in all."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from paceline.spec.model.layers import LayerSpec, MlpSpec
from paceline.spec.model.model import ModelSpec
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
    """The output features of each of this matmul's modules that has a LoRA adapter."""
    targets = (lora.targets or spec.lora_targets) if lora.rank and not linear.experts else ()
    return [outputs for name, outputs in linear.modules.items() if name in targets]


def adapter_size(linear: LinearSpec, spec: ModelSpec, lora: LoraSettings) -> int:
    return sum(lora.rank * (linear.in_features + x) for x in adapted_outputs(linear, spec, lora))


def block_weights(
    spec: ModelSpec, layer: LayerSpec, lora: LoraSettings, tp: int = 1, ep: int = 1
) -> Weights:
    linears = layer.linears(spec.hidden_size, tp).values()
    norms = len(layer.norms) * spec.hidden_size + sum(layer.mixer.norms().values())
    return Weights(
        norms + sum(x.size + x.out_features * x.bias for x in linears if not x.experts),
        sum(x.size * x.experts // ep for x in linears),
        sum(adapter_size(x, spec, lora) for x in linears),
    )


def table_weights(spec: ModelSpec, tp: int = 1) -> int:
    """The parameters of the embedding, or of the output layer."""
    return largest_part(spec.vocab_size, tp) * spec.hidden_size


def count_parameters(spec: ModelSpec) -> int:
    if spec.parameters:
        return spec.parameters
    blocks = sum(n * sum(block_weights(spec, x, LoraSettings())) for x, n in spec.kinds.items())
    return blocks + (2 - spec.tied_embeddings) * table_weights(spec) + spec.hidden_size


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
