"""One layer of Paceline's decoder."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from paceline.kernels.glu import glu
from paceline.model.attention import Attention
from paceline.model.forward_batch import ForwardBatch
from paceline.model.gated_delta import GatedDelta
from paceline.model.latent_attention import LatentAttention
from paceline.model.layers import Linear, RmsNorm
from paceline.model.mlp import Mlp
from paceline.model.moe import Moe
from paceline.model.offload import ActivationOffload
from paceline.model.recompute import SavedTensors, checkpointed, recomputable
from paceline.model.slices import SlicedModule, slices_of
from paceline.planner.cost.recomputation import Level
from paceline.runtime.compat import compile_forward
from paceline.spec.model.feed_forward import GEGLU, MlpSpec, MoeSpec
from paceline.spec.model.layers import PerLayerInputSpec
from paceline.spec.model.mixers import AttentionSpec, GatedDeltaSpec, LatentAttentionSpec
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.params import join

_MODULES: dict[type, Any] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    GatedDeltaSpec: GatedDelta,
    MlpSpec: Mlp,
    MoeSpec: Moe,
}
"""The module that implements each kind of spec."""


class Block(SlicedModule):
    output_scale: Tensor

    def __init__(self, model: ModelSpec, number: int) -> None:
        super().__init__()
        prefix, self.spec = model.layer_prefix(number), model.layers[number]
        self.recompute: Level = "none"
        self.offload: ActivationOffload | None = None
        others = self.spec.others(prefix, model.hidden_size)

        def norm(role: str) -> RmsNorm:
            return RmsNorm(others.get(role), model.norm_eps, model.norm_offset)

        def part(spec: Any) -> Any:
            return _MODULES[type(spec)](join(prefix, spec.module), spec, model)

        self.attention_norm, self.attention = norm("attention_norm"), part(self.spec.mixer)
        self.attention_post_norm = norm("attention_post_norm")
        self.mlp_norm, self.mlp = norm("mlp_norm"), part(self.spec.ffn)
        self.mlp_post_norm, own = norm("mlp_post_norm"), self.spec.per_layer_input
        self.per_layer_input = own and _PerLayerInput(prefix, own, model, norm("input_norm"))
        if self.spec.has_output_scale:
            self.declare("output_scale", slices_of([others["output_scale"]]))

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: ForwardBatch,
        own_input: Tensor | None,
        *kv: Tensor,
    ) -> tuple[Any, ...]:
        """Takes and returns `(x, residual)`, each (tokens, hidden). The next norm adds the two.

        `own_input` is this layer's per-layer input. Keys and values that layers share come in as
        `kv`, and follow the two results of the layer that stores them.
        """
        recomputes = self.recompute != "none"
        with SavedTensors(self.offload, x.shape) if recomputes or self.offload else nullcontext():
            normed, x = _norm(self.attention_norm, x, residual, recomputes)
            inner, x, *stored = self._checkpoint(
                "block", self._attention_and_mlp, normed, x, batch, *kv
            )
            y = self._scaled(self.mlp_post_norm(self.mlp.finish(inner, batch))[0])
            if self.per_layer_input is not None:
                x = x + y
                y = self.per_layer_input(x, own_input, batch)
            if self.spec.has_output_scale:
                return (x + y) * self.output_scale[0], None, *stored
            return y, x, *stored

    def compile_parts(self) -> None:
        """Compile each submodule. Compiled whole, the block would save more activations."""
        parts = (*self.children(), *([] if self.spec.moe else [self.mlp.down]))
        for part in (each for each in parts if [*each.parameters()]):
            compile_forward(part)

    def _attention_and_mlp(
        self, normed: Tensor, x: Tensor, batch: ForwardBatch, *kv: Tensor
    ) -> tuple[Tensor, ...]:
        mixed, *stored = self.attention(normed, batch, *kv)
        mixed = self._scaled(self.attention_post_norm(mixed)[0])
        return *self._checkpoint("feed_forward", self._mlp, mixed, x, batch), *stored

    def _mlp(self, mixed: Tensor, x: Tensor, batch: ForwardBatch) -> tuple[Tensor, ...]:
        normed, x = _norm(self.mlp_norm, mixed, x, self.recompute == "norms")
        return self.mlp(normed, batch), x

    def _checkpoint(
        self, level: Level, function: Callable[..., tuple[Tensor, ...]], *inputs: Any
    ) -> tuple[Tensor, ...]:
        """Call a part of the block, under activation checkpointing if the block is at `level`."""
        return checkpointed(function, *inputs) if self.recompute == level else function(*inputs)

    def _scaled(self, x: Tensor) -> Tensor:
        return x if (scale := self.spec.residual_scale) == 1 else x * scale


class _PerLayerInput(nn.Module):
    def __init__(
        self, prefix: str, spec: PerLayerInputSpec, model: ModelSpec, norm: RmsNorm
    ) -> None:
        super().__init__()
        linears = spec.linears(model.hidden_size).values()
        self.gate, self.projection = (Linear(prefix, each) for each in linears)
        self.norm = norm

    def forward(self, x: Tensor, own_input: Tensor, batch: ForwardBatch) -> Tensor:
        """What it adds to the residual stream `x`, from `own_input` (tokens, width)."""
        gated = glu(self.gate(x, batch.matmul), own_input, GEGLU)
        y: Tensor = self.norm(self.projection(gated, batch.matmul))[0]
        return y


def blocks_of(model: nn.Module) -> list[Block]:
    return [each for each in model.modules() if isinstance(each, Block)]


def _norm(
    norm: RmsNorm, x: Tensor, residual: Tensor | None, recomputes: bool
) -> tuple[Tensor, Tensor]:
    """The norm saves the sum in any case, so its output can be recomputed from that."""
    normed, total = norm(x, residual)
    return recomputable(normed, lambda x: norm(x)[0], total) if recomputes else normed, total
