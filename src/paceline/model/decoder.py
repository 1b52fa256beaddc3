"""Paceline's decoder, built from layer specs. It knows nothing of how it is sharded."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from paceline.data.loading.batches import MicroBatch, padded_size
from paceline.kernels.attention import AttentionKernels, PackedAttention
from paceline.kernels.flash_attention import choose_attention
from paceline.kernels.loss import Head
from paceline.model.attention import Attention
from paceline.model.balance import Balance, Routers
from paceline.model.causal_lm import CausalLM, ModelArgs, ShardingUnits
from paceline.model.forward_batch import ForwardBatch, MatmulOptions, rotation_for
from paceline.model.initialize import initialize
from paceline.model.layers import Embedding, Linear, RmsNorm
from paceline.model.mlp import Mlp
from paceline.model.moe import Moe
from paceline.model.offload import ActivationOffload
from paceline.model.recompute import SavedTensors, T, checkpointed, recomputable
from paceline.model.slices import TensorSlice, Writer
from paceline.model.tuning import Tuning
from paceline.planner.cost.recomputation import Level
from paceline.runtime.backend import backend_of
from paceline.runtime.compat import compile_forward
from paceline.spec.model.layers import AttentionSpec, MlpSpec, MoeSpec
from paceline.spec.model.model import ModelSpec, layer_prefix
from paceline.spec.model.params import FINAL_NORM

_MODULES: dict[type, Any] = {AttentionSpec: Attention, MlpSpec: Mlp, MoeSpec: Moe}
"""The module that implements each kind of spec."""


class Block(nn.Module):
    """One decoder layer."""

    def __init__(self, model: ModelSpec, number: int) -> None:
        super().__init__()
        prefix, self.spec = layer_prefix(number), model.layers[number]
        self._residual_scale = self.spec.residual_scale
        self.recompute: Level = "none"
        self.offload: ActivationOffload | None = None
        norms = (
            RmsNorm(f"{prefix}.{x}", model.hidden_size, model.norm_eps) for x in self.spec.norms
        )
        parts = (
            _MODULES[type(x)](f"{prefix}.{x.module}", x, model)
            for x in (self.spec.mixer, self.spec.ffn)
        )
        self.attention_norm, self.attention = next(norms), next(parts)
        self.mlp_norm, self.mlp = next(norms), next(parts)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns `(x, residual)`, each (tokens, hidden). The next norm adds the two."""
        recomputes = self.recompute != "none"
        with SavedTensors(self.offload, x.shape) if recomputes or self.offload else nullcontext():
            normed, x = _norm(self.attention_norm, x, residual, recomputes)
            inner, x = self._checkpoint("block", self._attention_and_mlp, normed, x, batch)
            return self._scaled(self.mlp.finish(inner, batch)), x

    def compile_parts(self) -> None:
        """Compile each submodule. Compiled whole, the block would save more activations."""
        for part in (*self.children(), *([] if self.spec.moe else [self.mlp.down])):
            compile_forward(part)

    def _attention_and_mlp(
        self, normed: Tensor, x: Tensor, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        mixed = self._scaled(self.attention(normed, batch))
        return self._checkpoint("feed_forward", self._mlp, mixed, x, batch)

    def _mlp(self, mixed: Tensor, x: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        normed, x = _norm(self.mlp_norm, mixed, x, self.recompute == "norms")
        return self.mlp(normed, batch), x

    def _checkpoint(self, level: Level, function: Callable[..., T], *inputs: Any) -> T:
        """Call a part of the block, under activation checkpointing if the block is at `level`."""
        return checkpointed(function, *inputs) if self.recompute == level else function(*inputs)

    def _scaled(self, x: Tensor) -> Tensor:
        return _times(x, self._residual_scale)


class Decoder(CausalLM):
    """A decoder-only transformer, built on the meta device. Trainable weights start in fp32."""

    def __init__(self, args: ModelArgs, layers: range | None = None, is_last: bool = True) -> None:
        spec, lora = args.spec, args.lora
        layers = range(spec.n_layers) if layers is None else layers
        super().__init__(args, layers, is_last)
        self.spec, self.dtype, self._layers = spec, args.dtype, layers
        self.routers = Routers.of(spec)
        is_first = layers.start == 0
        self._is_tied_here = spec.tied_embeddings and is_first and is_last
        self.embedding = Embedding(spec.embedding, spec.pad_token_id) if is_first else None
        self.blocks = nn.ModuleList(Block(spec, number) for number in layers)
        self.norm = RmsNorm(FINAL_NORM, spec.hidden_size, spec.norm_eps) if is_last else None
        self.head = Embedding(spec.head) if is_last and not self._is_tied_here else None
        self.attention_kernels = AttentionKernels()
        self._offload: ActivationOffload | None = None
        if lora.rank:
            self.requires_grad_(False).to(args.dtype)
            for module in self.modules():
                if isinstance(module, Linear):
                    module.add_lora(lora, lora.targets or spec.lora_targets)
                elif isinstance(module, Embedding) and (ids := lora.token_rows(spec.new_tokens)):
                    module.add_token_rows(ids)

    @classmethod
    def initial_weights(cls, args: ModelArgs) -> Writer:
        def write(shard: TensorSlice, into: Tensor) -> None:
            if args.weights is None or shard.param.role in ("lora_a", "lora_b"):
                initialize(shard, into, args.seed, args.spec.init_std)
            else:
                args.weights.read(shard, into)

        return write

    def tune(self, tuning: Tuning) -> None:
        self._offload = ActivationOffload() if tuning.offload_activations else None
        for number, block in zip(self._layers, blocks_of(self), strict=True):
            block.recompute = tuning.recompute[number] if tuning.recompute else "none"
            block.offload = self._offload
            if not block.spec.moe:
                block.mlp.tile_tokens = tuning.mlp_tile_tokens
            if tuning.compile:
                block.compile_parts()

    def sharding_units(self) -> ShardingUnits:
        embedding = [self.embedding] if self.embedding and not self._is_tied_here else []
        return ShardingUnits([*embedding, *self.blocks], [])

    def allocate(self, device: torch.device) -> None:
        self.to_empty(device=device)
        self._device, self.description = device, "Paceline's own decoder"
        first, windows = self.spec.layers[0].mixer, {x.mixer.window for x in self.spec.kinds}
        heads = (first.heads, first.kv_heads, first.head_dim)
        self.attention_kernels = choose_attention(device, self.dtype, heads, windows)
        if backend_of(device).kind == "gpu":
            self.description += f", with attention by {self.attention_kernels.name}"

    def prepare(
        self, batch: MicroBatch, matmul: MatmulOptions, balance: Balance | None, is_static: bool
    ) -> ForwardBatch:
        assert self.spec.rope is not None
        documents = batch.lengths, self._device, batch.prefixes
        keys = len(batch.tokens) + sum(batch.lengths[each] for each in batch.prefixes.values())
        static_keys = padded_size(keys) if is_static else None
        attend = PackedAttention(*documents, self.attention_kernels, static_keys)
        return ForwardBatch(rotation_for(self.spec.rope, *documents), attend, matmul, balance)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        if self.embedding is not None:
            x = self.embedding(x, self.dtype, batch.matmul)
            if batch.embedded is not None:
                x = x.index_copy(0, *batch.embedded)
            x = _times(x, self.spec.embedding_scale)
        if self._offload is not None:
            self._offload.begin_pass()
        residual = None
        for block in self.blocks:
            x, residual = block(x, residual, batch)
        if self.norm is not None:  # scaling the output layer's input scales the logits
            return _times(self.norm(x, residual)[0], self.spec.logit_scale)
        return x if residual is None else x + residual

    def output_layer(self) -> Head:
        head = self.head or self.embedding
        assert head is not None
        return head.as_head()

    def tied_weight(self) -> nn.Parameter | None:
        table = self.embedding or self.head
        if table is None or self._is_tied_here or not self.spec.tied_embeddings:
            return None
        return table.weight if table.token_rows is None else table.token_rows


def blocks_of(model: nn.Module) -> list[Block]:
    return [each for each in model.modules() if isinstance(each, Block)]


def _norm(
    norm: RmsNorm, x: Tensor, residual: Tensor | None, recomputes: bool
) -> tuple[Tensor, Tensor]:
    """The norm saves the sum in any case, so its output can be recomputed from that."""
    normed, total = norm(x, residual)
    return recomputable(normed, lambda x: norm(x)[0], total) if recomputes else normed, total


def _times(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
