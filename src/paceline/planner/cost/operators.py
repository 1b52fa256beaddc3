"""The operators of each layer, with their arithmetic, their memory traffic and what they save."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from paceline.planner.cost.placement import Layer
from paceline.planner.cost.weights import adapted_outputs, per_layer_weights, table_weights
from paceline.planner.workload import RankWork, Workload
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import (
    AttentionSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    visible_pairs,
)
from paceline.spec.model.params import LinearSpec, Projection, largest_part

_TILE = 128
_MOST_TILES_COUNTED = 256
_DELTA_CHUNK, _DELTA_KERNELS = (
    64,
    8,
)  # of the chunked delta rule, and its launches in a forward pass


class KernelCost(NamedTuple):
    unit: Literal["matmul", "grouped", "attention", "stream", "chain"]
    """`stream` and `chain` are memory-bound. A `chain` is several streams unless it is fused."""
    flops: float
    bytes: float
    tiles: float = 0
    """A matmul's tiles, or the scores that flash attention computes."""
    is_fp8: bool = False


Kernels = tuple[KernelCost, ...]


class Operator(NamedTuple):
    name: str
    forward: Kernels
    input_gradient: Kernels
    weight_gradient: Kernels = ()
    saved_bytes: float = 0
    """The bytes saved for the backward pass."""
    deferred_bytes: float = 0
    """The bytes that Paceline keeps while the weight gradient is deferred, recomputed or not."""

    @property
    def kernels(self) -> Kernels:
        return self.forward + self.input_gradient + self.weight_gradient


@lru_cache(maxsize=16384)
def operators(workload: Workload, layer: Layer, work: RankWork) -> tuple[Operator, ...]:
    ep = work.ep if isinstance(layer, LayerSpec) and layer.moe else 1
    plain = work._replace(ep=ep, recompute="none", cuda_graphs=False)
    if plain != work:  # they are the same, and may be in the cache
        return operators(workload, layer, plain)
    builder = _Builder(workload, work)
    if isinstance(layer, LayerSpec):
        return tuple(builder.block(layer))
    return tuple(builder.head() if layer == "head" else builder.embedding())


def matmul(m: float, n: float, k: float, value_bytes: float, groups: float = 0) -> KernelCost:
    """The kernel for (m, k) @ (k, n), once or for each of several groups."""
    times = groups or 1
    tiles = math.ceil(m / _TILE) * math.ceil(n / _TILE) * times
    moved = value_bytes * (m * k + k * n + m * n) * times
    return KernelCost("grouped" if groups else "matmul", 2 * m * n * k * times, moved, tiles)


def _stream(moved: float) -> KernelCost:
    return KernelCost("stream", 0, moved)


class _Builder:
    def __init__(self, workload: Workload, work: RankWork) -> None:
        self._workload, self._work = workload, work
        self._spec, self._traits = workload.spec, workload.framework
        self._bytes, self._is_frozen = workload.value_bytes, bool(workload.lora.rank)
        # Autograd keeps each step of RMSNorm and SwiGLU. LayerNorm and GELU are one kernel each.
        is_fused = workload.is_fused or self._traits.own_backward
        self._keeps_steps = self._spec.is_gated and not is_fused
        self._residual = work.residual_rows * self._spec.hidden_size

    def embedding(self) -> Iterator[Operator]:
        spec, work = self._spec, self._work
        rows = _stream(2 * self._bytes * work.rows * spec.hidden_size)
        angles = 4 * work.rows * spec.layers[0].mixer.head_dim  # all blocks share them
        if spec.per_layer_inputs:
            projection = spec.per_layer_inputs[1]
            yield self._linear("per-layer projection", projection, work.residual_rows)
            mixing = self._chain(
                "per-layer inputs", work.residual_rows * projection.out_features, 9, 7
            )
            yield mixing._replace(
                saved_bytes=2 * self._bytes * work.residual_rows * projection.out_features
            )
        if self._is_frozen:  # so the first norm has no gradient to give, and keeps nothing
            spared = self._norm("", work.residual_rows, spec.hidden_size).saved_bytes
            yield Operator("embedding", (rows,), (), (), angles - spared)
        else:
            table = _stream(
                4 * self._bytes * (table_weights(spec, work.tp) + per_layer_weights(spec, work.tp))
            )
            yield Operator("embedding", (rows,), (rows, table), (), angles + 8 * work.rows)

    def block(self, layer: LayerSpec) -> Iterator[Operator]:
        work, matrices = self._work, layer.linears(self._spec.hidden_size, self._work.tp)
        yield self._residual_norm("attention norm")
        if latent := matrices.get("latent"):  # Paceline gathers the tokens before this
            rows = work.rows if self._traits.own_backward else work.residual_rows
            yield self._linear("latent", latent, rows)
            yield self._norm("latent norm", rows, latent.out_features)
        yield from (
            self._column_parallel(x, matrices[x]) for x in ("qkv", "q", "kv") if x in matrices
        )
        if isinstance(layer.mixer, GatedDeltaSpec):
            yield self._linear("gates", matrices["gates"], work.rows, keeps=0, is_fp8=False)
            yield from self._gated_delta(layer.mixer)
        else:
            yield from self._attention(layer.mixer)
        # Plain attention has kept its output already.
        is_gated = not isinstance(layer.mixer, AttentionSpec) or layer.mixer.output_gate
        keeps = is_gated and self._traits.own_backward
        yield self._linear("out", matrices["out"], work.rows, keeps)
        if layer.post_norms[0]:
            yield self._norm("attention post norm", work.residual_rows, self._spec.hidden_size)
        if not self._traits.own_backward:
            yield self._chain("attention residual", self._residual, 3, 3)
        yield self._residual_norm("mlp norm")
        if "up" in matrices and self._workload.mlp_tile_tokens:
            yield self._in_tiles(matrices, self._workload.mlp_tile_tokens)
        elif "up" in matrices:
            yield self._column_parallel("up", matrices["up"])
            yield from self._down("", matrices["down"], work.rows)
        if layer.moe:
            yield from self._experts(matrices)
        if layer.post_norms[1]:
            yield self._norm("mlp post norm", work.residual_rows, self._spec.hidden_size)
        if layer.per_layer_input:
            yield self._linear("input gate", matrices["input_gate"], work.residual_rows)
            yield from self._down("input ", matrices["input_projection"], work.residual_rows)
            yield self._norm("input norm", work.residual_rows, self._spec.hidden_size)
        if layer.has_output_scale:
            yield self._chain("output scale", self._residual, 5, 2)
        if not self._traits.own_backward:
            yield self._chain("mlp residual", self._residual, 3, 3)

    def head(self) -> Iterator[Operator]:
        spec, work, kept = self._spec, self._work, self._traits.logit_bytes
        yield self._norm("norm", work.residual_rows, spec.hidden_size)
        rows = work.rows * (1 if kept else self._workload.examples.target_share)
        matrix = LinearSpec((Projection("lm_head", spec.vocab_size),), spec.hidden_size, 0)
        matrix = matrix.on_rank(work.tp)
        head = self._linear("head", matrix, max(rows, 1), is_fp8=False)
        loss = self._chain("loss", rows * matrix.out_features, 3, 2)
        if kept:
            yield from (head, loss)
        else:  # all its gradients are formed at once, and that of its input is kept
            kernels = (*head.forward, *loss.forward, *loss.input_gradient, *head.input_gradient)
            saved = rows * (self._bytes * spec.hidden_size + 3 * 8)  # with its row, id and index
            yield Operator("head and loss", (*kernels, *head.weight_gradient), (), (), saved)

    def _gated_delta(self, spec: GatedDeltaSpec) -> Iterator[Operator]:
        """Its backward pass runs the forward pass again, as it keeps only the rule's inputs."""
        work, size = self._work, self._bytes
        (_, channels), (heads, width, v_width) = spec.state(work.tp)
        convolved, values = work.rows * channels, work.rows * heads * v_width
        yield self._chain("convolution", convolved, 2, 5)._replace(saved_bytes=size * convolved)
        flops = work.rows * heads * (6 * width * v_width + 4 * _DELTA_CHUNK * (width + v_width))
        moved = size * (3 * convolved + 5 * values + 2 * values * width / _DELTA_CHUNK)
        rule = (KernelCost("attention", flops / _DELTA_KERNELS, moved / _DELTA_KERNELS),)
        yield Operator(
            "attention", rule * _DELTA_KERNELS, rule * 3 * _DELTA_KERNELS, (), size * convolved
        )
        yield self._chain("gated norm", values, 5, 8)._replace(saved_bytes=3 * size * values)

    def _attention(self, spec: AttentionSpec | LatentAttentionSpec) -> Iterator[Operator]:
        work, size, window = self._work, self._bytes, spec.window
        heads, kv_heads = largest_part(spec.heads, work.tp), largest_part(spec.kv_heads, work.tp)
        channels, length = spec.score_channels, self._workload.examples.document_tokens
        head_rows = work.rows * (heads + kv_heads)
        rotated = spec.head_dim if isinstance(spec, AttentionSpec) else spec.rope_dim
        qk_norm = isinstance(spec, AttentionSpec) and bool(spec.qk_norm)
        if self._traits.own_backward:  # one kernel, which keeps the norms' input
            kept = size * head_rows * spec.head_dim * qk_norm
            values = work.rows * kv_heads * spec.head_dim
            rope = self._chain("rope", head_rows * rotated + values, 2, 2 + qk_norm)
            yield rope._replace(saved_bytes=kept)
        else:
            if qk_norm:  # its input is a view, which keeps the values alive as well
                norm = self._norm("qk norm", head_rows, spec.head_dim)
                values = size * work.rows * kv_heads * spec.head_dim
                yield norm._replace(saved_bytes=norm.saved_bytes + values)
            yield self._chain("rope", head_rows * rotated, 2, 2)

        if isinstance(spec, AttentionSpec) and spec.output_gate:
            gates = work.rows * heads * spec.head_dim
            yield self._chain("output gate", gates, 9, 10)._replace(saved_bytes=size * gates)
        held = size * head_rows * channels  # queries, keys, values and the output
        if self._workload.flash_attention:
            pairs = work.rows * heads * visible_pairs(length, window) / length
            # Tiles on the diagonal are computed whole. The backward pass makes the scores again.
            scores, flops = pairs + work.rows * heads * min(_TILE, length / 2), 2 * pairs * channels
            forward = KernelCost("attention", flops, held, scores)
            backward = KernelCost("attention", 2.5 * flops, 2.5 * held, 2.5 * scores)
            yield Operator("attention", (forward,), (backward,), (), held + 4 * work.rows * heads)
        else:  # softmax and dropout keep 5 bytes for each score (arXiv 2205.05198)
            groups, scores = work.rows * heads / length, work.rows * heads * length
            product = matmul(length, length, channels / 2, size, groups)._replace(unit="matmul")
            steps = (product, _stream(2 * size * scores), _stream((2 * size + 1) * scores), product)
            backward_steps = (*[product] * 4, _stream((2 * size + 1) * scores))
            backward_steps += (_stream(3 * size * scores),)
            yield Operator("attention", (), (), (), held)
            yield Operator("scores", steps, backward_steps, saved_bytes=(2 * size + 1) * scores)

    def _experts(self, matrices: dict[str, LinearSpec]) -> Iterator[Operator]:
        router, inward = matrices["router"], matrices["expert_up"]
        rows = self._work.rows / self._work.tp  # each token is routed by one rank
        routed, width = rows * inward.top_k, self._spec.hidden_size
        if "shared_up" in matrices:
            yield self._linear("shared up", matrices["shared_up"], rows)
            yield from self._down("shared ", matrices["shared_down"], rows)
        yield self._linear("router", router, rows, "shared_up" not in matrices, is_fp8=False)
        small = (_stream(8 * rows * router.out_features),)
        indices = 4 * ((2 * rows + 1) * router.out_features + 8 * routed + rows)  # and scores
        indices -= 8 * routed * self._traits.own_backward  # one permutation serves both ways
        yield Operator("routing", small * 8, small * 3, (), indices)
        yield self._chain("permute", routed * width, 2, 2)
        yield self._linear("expert up", inward, routed)
        yield from self._down("expert ", matrices["expert_down"], routed)
        combine = self._chain("combine", routed * width, 2, 3)
        # The tuned trainers weight a token before its expert's last matmul, and keep nothing here.
        yield combine._replace(saved_bytes=self._bytes * routed * width * (not self._traits.fused))

    def _down(self, prefix: str, matrix: LinearSpec, rows: float) -> Iterator[Operator]:
        values, inputs = rows * matrix.in_features, 1 + self._spec.is_gated
        kept = inputs + self._keeps_steps
        activation = self._chain(f"{prefix}activation", values, inputs + 1, 2 * inputs + 1)
        yield activation._replace(saved_bytes=self._bytes * values * kept)
        yield self._linear(f"{prefix}down", matrix, rows, keeps=not self._traits.own_backward)

    def _in_tiles(self, matrices: dict[str, LinearSpec], tokens: int) -> Operator:
        """The feed-forward layer, which keeps only its input and runs its forward pass twice."""
        count = min(math.ceil(self._work.rows / tokens), _MOST_TILES_COUNTED)
        tile = _Builder(self._workload, self._work._replace(tokens=self._work.tokens / count))
        up = tile._column_parallel("up", matrices["up"])
        steps = [up, *tile._down("", matrices["down"], tile._work.rows)]
        forward = tuple(kernel for each in steps for kernel in each.forward)
        backward = tuple(kernel for each in steps for kernel in each.kernels)
        saved = self._bytes * self._work.rows * self._spec.hidden_size
        return Operator("tiled mlp", forward * count, backward * count, (), saved)

    def _column_parallel(self, name: str, matrix: LinearSpec) -> Operator:
        """A column-parallel layer, whose input is all-gathered from the residual stream."""
        work = self._work
        keeps = work.residual_rows / work.rows if self._traits.regathers else 1
        return self._linear(name, matrix, work.rows, keeps)

    def _linear(
        self, name: str, matrix: LinearSpec, rows: float, keeps: float = 1, is_fp8: bool = True
    ) -> Operator:
        """A linear layer's kernels. `keeps` is the share of its input that it saves."""
        is_own = self._traits.own_backward
        is_fp8 &= self._workload.precision == "fp8"
        size, lora = self._bytes, self._workload.lora
        outputs, inputs = matrix.out_features, matrix.in_features
        groups = matrix.experts // self._work.ep
        each = rows / (groups or 1)

        def product(m: float, n: float, k: float, result_bytes: float) -> KernelCost:
            kernel = matmul(m, n, k, 1 if is_fp8 else size, groups)
            more = (result_bytes - (1 if is_fp8 else size)) * m * n * (groups or 1)
            return kernel._replace(bytes=kernel.bytes + more, is_fp8=is_fp8)

        forward = [product(each, outputs, inputs, size)]
        backward = [product(each, inputs, outputs, size)]
        summed = 2 * self._workload.gradient_bytes  # read, and written back
        weight = () if self._is_frozen else (product(outputs, inputs, each, summed),)
        if is_fp8:  # each operand is read, and written as it is and transposed
            forward.append(KernelCost("chain", 0, (size + 2) * rows * inputs))
            backward.append(KernelCost("chain", 0, (size + 2) * rows * outputs))
        if is_fp8 and is_own:  # it looks for the largest value first, and keeps no rounded copy
            rounding = _stream((2 * size + 1) * (rows + outputs * (groups or 1)) * inputs)
            forward[-1] = rounding
            backward += [rounding, _stream(size * rows * outputs)]
        if lora.base_bits:
            moved = (self._workload.matrix_bytes + size) * matrix.size * (groups or 1)
            dequantizing = _stream(moved)
            forward, backward = [*forward, dequantizing], [*backward, dequantizing]
        adapted = adapted_outputs(matrix, self._spec, lora)
        low = lora.rank * len(adapted)
        sides = [(inputs, low), *((width, lora.rank) for width in adapted)] if adapted else []
        is_merged = is_own and self._work.on_gpu and adapted  # B is one block-diagonal matrix
        for width, rank in [(inputs, low), (outputs, low)] if is_merged else sides:
            forward.append(matmul(each, width, rank, size, groups))
            backward += [forward[-1], matmul(width, rank, each, size, groups)]
        keeps *= not self._is_frozen or bool(adapted)
        saved = rows * (inputs * keeps * (1 if is_fp8 and not is_own else size) + low * size)
        deferred = size * rows * (inputs + outputs) * (is_own and not self._is_frozen)
        return Operator(name, tuple(forward), tuple(backward), weight, saved, deferred)

    def _residual_norm(self, name: str) -> Operator:
        """A norm on the residual stream. Paceline fuses the residual add into both passes."""
        norm = self._norm(name, self._work.residual_rows, self._spec.hidden_size)
        if not self._traits.own_backward:
            return norm
        return self._chain(name, self._residual, 4, 4)._replace(saved_bytes=norm.saved_bytes)

    def _norm(self, name: str, rows: float, width: int) -> Operator:
        kept = 4 + self._bytes if self._keeps_steps else self._bytes
        return self._chain(name, rows * width, 2, 3)._replace(saved_bytes=rows * (kept * width + 4))

    def _chain(self, name: str, values: float, forward: int, backward: int) -> Operator:
        """An elementwise op that, fused, makes `forward` and `backward` passes over `values`."""
        there, back = (
            KernelCost("chain", 0, self._bytes * values * n) for n in (forward, backward)
        )
        return Operator(name, (there,), (back,))
