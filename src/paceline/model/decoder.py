"""The one decoder. It takes a flat run of tokens, and knows nothing of how it is sharded."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from paceline.kernels.gradients import GradientSink
from paceline.kernels.loss import Head
from paceline.kernels.qkv import split_qkv
from paceline.model.context import Context
from paceline.model.experts import Experts, Mixture
from paceline.model.layers import Linear, RmsNorm, Vocabulary
from paceline.model.offload import ActivationOffload
from paceline.model.recompute import SavedTensors, T, checkpointed, in_tiles, recomputable
from paceline.planner.cost.recomputation import Level
from paceline.runtime.compiling import compile_forward
from paceline.spec.architecture import Architecture
from paceline.spec.settings.sections import LoraSettings

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Attention(nn.Module):
    def __init__(self, prefix: str, shape: Architecture, window: int | None) -> None:
        super().__init__()
        self._head_dim, self._window = shape.head_dim, window
        queries, keys = shape.n_heads * shape.head_dim, shape.n_kv_heads * shape.head_dim
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = Linear(prefix, outputs, shape.hidden_size, shape.qkv_bias)
        self.q_norm, self.k_norm = (
            RmsNorm(f"{prefix}.{name}", shape.head_dim, shape.norm_eps) if shape.qk_norm else None
            for name in ("q_norm", "k_norm")
        )
        self.out = Linear(prefix, {"o_proj": shape.hidden_size}, queries, shape.output_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        keys, qkv = self.qkv.outputs()["k_proj"], self.qkv(x, context)
        norms: tuple[Any, ...] = ()
        if self.q_norm is not None and self.k_norm is not None:
            norms = self.q_norm.weight, self.k_norm.weight, self.q_norm.eps
        heads, kv_heads = qkv.unflatten(1, (-1, self._head_dim)), keys.stop - keys.start
        q, k, v = split_qkv(heads, kv_heads // self._head_dim, context.rotation, *norms)
        y: Tensor = self.out(context.attend(q, k, v, self._window).flatten(1), context)
        return y


class FeedForward(nn.Module):
    def __init__(self, prefix: str, shape: Architecture) -> None:
        super().__init__()
        hidden, inner = shape.hidden_size, shape.intermediate_size
        self.gate_up = Linear(
            prefix, {"gate_proj": inner, "up_proj": inner}, hidden, shape.mlp_bias
        )
        self.down = Linear(prefix, {"down_proj": hidden}, inner, shape.mlp_bias)
        self.tile_tokens: int | None = None
        """If set, `finish` does all the work, on so many tokens at a time."""
        self.reduce: Callable[[Tensor], Tensor] = lambda y: y
        """Under tensor parallelism, it sums the ranks' results."""

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """The first matmul, which a block may compute again. `finish` does the rest."""
        gate_up: Tensor = x if self.tile_tokens else self.gate_up(x, context)
        return gate_up

    def finish(self, inner: Tensor, context: Context) -> Tensor:
        if not self.tile_tokens:
            return self.reduce(self.down(inner, context, gated=True))
        at_once = copy.copy(context)
        at_once.sink = context.sink and GradientSink()  # putting work off would keep every tile

        def whole(tile: Tensor) -> Tensor:
            y: Tensor = self.down(self.gate_up(tile, at_once), at_once, gated=True)
            return y

        return self.reduce(in_tiles(whole, inner, self.tile_tokens, self.parameters()))


class Block(nn.Module):
    def __init__(self, shape: Architecture, layer: int) -> None:
        super().__init__()
        prefix, width, eps = f"model.layers.{layer}", shape.hidden_size, shape.norm_eps
        self.recompute: Level = "none"
        self.offload: ActivationOffload | None = None
        self.attention_norm = RmsNorm(f"{prefix}.input_layernorm", width, eps)
        self.attention = Attention(f"{prefix}.self_attn", shape, shape.windows[layer])
        self.mlp_norm = RmsNorm(f"{prefix}.post_attention_layernorm", width, eps)
        is_mixture = shape.has_experts(layer)
        self.mlp = (
            Mixture(prefix, shape, layer) if is_mixture else FeedForward(f"{prefix}.mlp", shape)
        )

    def forward(
        self, x: Tensor, residual: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor]:
        """The hidden states come and go as two terms, which the next norm adds as it reads them."""
        recomputes = self.recompute != "none"
        with SavedTensors(self.offload, x.shape) if recomputes or self.offload else nullcontext():
            normed, x = _norm(self.attention_norm, x, residual, recomputes)
            inner, x = self._at("block", self._attend_and_widen, normed, x, context)
            return self.mlp.finish(inner, context), x

    def compile_parts(self) -> None:
        """Given the whole block, the compiler would decide what is kept, and keep more."""
        last = [self.mlp.down] if isinstance(self.mlp, FeedForward) else []
        for part in (*self.children(), *last):
            compile_forward(part)

    def _attend_and_widen(
        self, normed: Tensor, x: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        return self._at("feed_forward", self._widen, self.attention(normed, context), x, context)

    def _widen(self, mixed: Tensor, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        normed, x = _norm(self.mlp_norm, mixed, x, self.recompute == "norms")
        return self.mlp(normed, context), x

    def _at(self, level: Level, function: Callable[..., T], *inputs: Any) -> T:
        """Call a part of the block that is computed again at this level."""
        return checkpointed(function, *inputs) if self.recompute == level else function(*inputs)


def _norm(
    norm: RmsNorm, x: Tensor, residual: Tensor | None, recomputes: bool
) -> tuple[Tensor, Tensor]:
    """The norm keeps the sum in any case, so its result can be made again from that."""
    normed, total = norm(x, residual)
    return recomputable(normed, lambda x: norm(x)[0], total) if recomputes else normed, total


class Decoder(nn.Module):
    """The whole model, or a run of its layers. The weights that it trains start in fp32."""

    def __init__(
        self,
        shape: Architecture,
        dtype: torch.dtype,
        lora: LoraSettings,
        layers: range | None = None,
        is_last: bool = True,
    ) -> None:
        super().__init__()
        layers = range(shape.n_layers) if layers is None else layers
        self.dtype, self.width, self._layers = dtype, shape.hidden_size, layers
        is_first, table = layers.start == 0, (shape.vocab_size, shape.hidden_size)
        self.shares_embedding = shape.tied_embeddings and is_first and is_last
        self.embedding = Vocabulary(EMBEDDING, table, shape.pad_token_id) if is_first else None
        self.blocks = nn.ModuleList(Block(shape, layer) for layer in layers)
        self.norm = RmsNorm("model.norm", shape.hidden_size, shape.norm_eps) if is_last else None
        self.head = None
        self._offload: ActivationOffload | None = None
        if is_last and not self.shares_embedding:
            self.head = Vocabulary(EMBEDDING if shape.tied_embeddings else HEAD, table)
        if lora.rank:
            self.requires_grad_(False).to(dtype)
            for module in self.modules():
                if isinstance(module, Linear):
                    module.adapt(lora, lora.targets or shape.adaptable)
                elif isinstance(module, Vocabulary) and (ids := lora.token_rows(shape.new_tokens)):
                    module.adapt(ids)

    def each_block(self) -> list[Block]:
        return [each for each in self.blocks if isinstance(each, Block)]

    def pack(self, bits: int) -> None:
        """Hold the blocks' frozen matrices in so many bits."""
        for module in self.modules():
            if isinstance(module, Linear) and not module.is_exact:
                module.pack("weight", bits)
            elif isinstance(module, Experts):
                module.pack("gate_up", bits)
                module.pack("down", bits)

    def tune(
        self,
        recompute: Sequence[Level],
        compiles: bool,
        mlp_tile_tokens: int | None = None,
        offloads: bool = False,
    ) -> None:
        """`recompute` is for each layer of the whole model, or empty."""
        self._offload = ActivationOffload() if offloads else None
        for layer, block in zip(self._layers, self.each_block(), strict=True):
            block.recompute, block.offload = (
                recompute[layer] if recompute else "none",
                self._offload,
            )
            if isinstance(block.mlp, FeedForward):
                block.mlp.tile_tokens = mlp_tile_tokens
            if compiles:
                block.compile_parts()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """From tokens to what `context` reads out; between parts, hidden states."""
        x = self.hidden_states(x, context)
        return x if self.norm is None else context.read_out(x, self.output_layer())

    def hidden_states(self, x: Tensor, context: Context) -> Tensor:
        """(tokens, width) after the last of its layers, and after the final norm if it has that."""
        if self.embedding is not None:
            x = self.embedding(x, self.dtype, context)
            if context.embedded is not None:
                x = x.index_copy(0, *context.embedded)
        if self._offload is not None:
            self._offload.begin_pass()
        residual = None
        for block in self.blocks:
            x, residual = block(x, residual, context)
        if self.norm is not None:
            x = self.norm(x, residual)[0]
        elif residual is not None:
            x = x + residual
        return x

    def output_layer(self) -> Head:
        head = self.head or self.embedding
        assert head is not None
        return head.as_head()
