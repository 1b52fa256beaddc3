"""Estimate generation: the latency of a prompt and of each token, and the largest batch.

This is the roofline of an engine that replays captured graphs, so the host is never in the way.
"""

import math
from dataclasses import dataclass

from paceline.planner.cost.cost_model import CostModel
from paceline.planner.cost.memory import GIB, taken_bytes
from paceline.planner.cost.operators import KernelCost, matmul
from paceline.planner.cost.placement import rank_weights
from paceline.planner.cost.weights import per_layer_weights, table_weights
from paceline.planner.search import HEADROOM
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import GatedDeltaSpec
from paceline.spec.model.params import LinearSpec, largest_part

_SMALL_KERNELS_IN_A_BLOCK = 5


@dataclass(frozen=True)
class ServingPlan:
    tp: int
    weight_bits: int
    weights_gib: float
    """The weights on each device."""
    largest_batch: int
    """Requests of full length whose keys and values fit beside the weights."""
    fits: bool
    prefill_s: float
    """The latency of one prompt alone."""
    decode_s: float
    """The time per output token, for one request alone."""
    batch_decode_s: float | None
    """The time per output token, at the largest batch."""
    tokens_per_s: float | None
    """New tokens at the largest batch, counting the time that its prompts take."""


@dataclass(frozen=True)
class ServingReport:
    model: str
    device: str
    prompt_tokens: int
    new_tokens: int
    plans: list[ServingPlan]


def serving_plan(model: CostModel, tp: int, bits: int, new_tokens: int) -> ServingPlan:
    replica, prompt = _Replica(model, tp, bits), model.workload.examples.longest
    device, memory = model.cluster.device, model.constants.memory
    taken = taken_bytes(model, tp) + replica.weights
    free = (HEADROOM * device.memory_gib - memory.workspace_gib) * GIB - taken
    largest = max(int(free / replica.cache(prompt + new_tokens)), 0)
    context, prefill = prompt + new_tokens // 2, replica.seconds(1, prompt, prompt)
    batched = replica.seconds(largest, 1, context) if largest else None
    return ServingPlan(
        tp=tp,
        weight_bits=bits,
        weights_gib=replica.weights / GIB,
        largest_batch=largest,
        fits=largest > 0,
        prefill_s=prefill,
        decode_s=replica.seconds(1, 1, context),
        batch_decode_s=batched,
        tokens_per_s=batched and largest * new_tokens / (largest * prefill + new_tokens * batched),
    )


class _Replica:
    """One of the `tp` devices that together hold a copy of the model."""

    def __init__(self, model: CostModel, tp: int, bits: int) -> None:
        self._model, self._tp, workload = model, tp, model.workload
        self._spec, self._size = workload.spec, workload.value_bytes
        self._weight_bytes = (bits + 0.25 * (bits < 16)) / 8  # with a 16-bit scale for 64 values
        self._blocks = [*workload.spec.kinds.items()]
        blocks = rank_weights(workload, tuple(self._blocks), tp, 1).all
        tables = (2 - self._spec.tied_embeddings) * table_weights(self._spec, tp)
        tables += per_layer_weights(self._spec, tp)
        matrices = blocks.dense + blocks.routed / tp
        self.weights = matrices * self._weight_bytes + tables * self._size

    def cache(self, tokens: int) -> float:
        return sum(self._layer_cache(layer, tokens) * count for layer, count in self._blocks)

    def seconds(self, requests: int, tokens: int, context: int) -> float:
        """The time to run `tokens` more tokens of each request, which then has `context` in all."""
        model, spec, rows = self._model, self._spec, requests * tokens
        vocabulary = largest_part(spec.vocab_size, self._tp)
        head = matmul(requests, vocabulary, spec.hidden_size, self._size)
        residual = self._size * rows * spec.hidden_size
        total = model.roofline.seconds(head)
        for layer, count in self._blocks:
            mixer, share = (
                layer.mixer,
                largest_part(layer.mixer.heads, self._tp) / layer.mixer.heads,
            )
            flops = requests * share * (mixer.flops(context) - mixer.flops(context - tokens))
            scores = flops / (2 * mixer.score_channels) if mixer.attention_heads else 0
            cached = requests * self._layer_cache(layer, context)
            matrices = layer.linears(spec.hidden_size, self._tp).values()
            kernels = [
                KernelCost("attention", flops, cached, scores),
                *(self._product(matrix, rows) for matrix in matrices),
                *[KernelCost("stream", 0, 3 * residual)] * _SMALL_KERNELS_IN_A_BLOCK,
            ]
            sums = 2 * model.network.all_reduce(residual, self._tp, 1)
            total += count * (sum(map(model.roofline.seconds, kernels)) + sums)
        return total * model.cluster.time_factor

    def _layer_cache(self, layer: LayerSpec, tokens: int) -> float:
        if isinstance(layer.mixer, GatedDeltaSpec):
            inputs, state = map(math.prod, layer.mixer.state(self._tp))
            return self._size * inputs + 4 * state
        channels = math.prod(layer.mixer.cache(self._tp))
        return self._size * channels * min(tokens, layer.mixer.window or tokens)

    def _product(self, matrix: LinearSpec, rows: int) -> KernelCost:
        read, ways = 1.0, 1
        if matrix.experts:  # only those that some token chose are read
            read = matrix.experts * (1 - (1 - matrix.top_k / matrix.experts) ** rows)
            ways = self._tp
        outputs = matrix.out_features / ways
        kernel = matmul(rows * matrix.top_k / read, outputs, matrix.in_features, self._size, read)
        spared = (self._size - self._weight_bytes) * outputs * matrix.in_features * read
        return kernel._replace(unit="matmul", bytes=kernel.bytes - spared)
