"""The one decoder. It takes a flat run of tokens, and knows nothing of how it is sharded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline.kernels.rope import rotate
from paceline.model.context import Context
from paceline.model.experts import Experts, Mixture
from paceline.model.layers import Linear, RmsNorm, Vocabulary
from paceline.model.recompute import T, again, recalling
from paceline.planner.recomputation import Level
from paceline.runtime.compiling import compile_forward
from paceline.spec.architecture import Architecture
from paceline.spec.settings import LoraSettings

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
        heads = [(each.stop - each.start) // self._head_dim for each in self.qkv.outputs().values()]
        q, k, v = self.qkv(x, context).unflatten(1, (-1, self._head_dim)).split(heads, 1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, k, context.rotation)
        # As a view, v would keep the unrotated q and k alive until the backward pass.
        mixed = context.attend(q, k, v.contiguous(), self._window)
        y: Tensor = self.out(mixed.flatten(1), context)
        return y


class FeedForward(nn.Module):
    def __init__(self, prefix: str, shape: Architecture) -> None:
        super().__init__()
        hidden, inner = shape.hidden_size, shape.intermediate_size
        self.gate_up = Linear(
            prefix, {"gate_proj": inner, "up_proj": inner}, hidden, shape.mlp_bias
        )
        self.down = Linear(prefix, {"down_proj": hidden}, inner, shape.mlp_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """The first matmul, which a block may compute again. `finish` does the rest."""
        gate_up: Tensor = self.gate_up(x, context)
        return gate_up

    def finish(self, gate_up: Tensor, context: Context) -> Tensor:
        y: Tensor = self.down(gate_up, context, gated=True)
        return y


class Block(nn.Module):
    def __init__(self, shape: Architecture, layer: int) -> None:
        super().__init__()
        prefix, width, eps = f"model.layers.{layer}", shape.hidden_size, shape.norm_eps
        self.recompute: Level = "none"
        self.attention_norm = RmsNorm(f"{prefix}.input_layernorm", width, eps)
        self.attention = Attention(f"{prefix}.self_attn", shape, shape.windows[layer])
        self.mlp_norm = RmsNorm(f"{prefix}.post_attention_layernorm", width, eps)
        is_mixture = shape.has_experts(layer)
        self.mlp = (
            Mixture(prefix, shape, layer) if is_mixture else FeedForward(f"{prefix}.mlp", shape)
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        with recalling(self.recompute != "none"):
            inner, x = self._at(["block"], self._attend_and_widen, x, context)
            return self.mlp.finish(inner, context) + x

    def compile_parts(self) -> None:
        """Given the whole block, the compiler would decide what is kept, and keep more."""
        last = [self.mlp.down] if isinstance(self.mlp, FeedForward) else []
        for part in (*self.children(), *last):
            compile_forward(part)

    def _attend_and_widen(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        normed = self._at(["norms", "feed_forward"], self.attention_norm, x)
        return self._at(["feed_forward"], self._widen, self.attention(normed, context), x, context)

    def _widen(self, mixed: Tensor, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        normed, x = self._at(["norms"], self.mlp_norm, mixed, x)
        return self.mlp(normed, context), x

    def _at(self, levels: list[Level], function: Callable[..., T], *inputs: Any) -> T:
        """Call a part of the block that is computed again at these levels."""
        return again(function, *inputs) if self.recompute in levels else function(*inputs)


class Decoder(nn.Module):
    """The whole model, or a run of its layers. It keeps the weights that it trains in fp32."""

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
        if is_last and not self.shares_embedding:
            self.head = Vocabulary(EMBEDDING if shape.tied_embeddings else HEAD, table)
        if lora.rank:
            self.requires_grad_(False).to(dtype)
            for module in self.modules():
                if isinstance(module, Linear):
                    module.adapt(lora, lora.targets or shape.adaptable)
                elif isinstance(module, Vocabulary) and shape.new_tokens:
                    module.adapt(shape.new_tokens)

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

    def tune(self, recompute: Sequence[Level], compiles: bool) -> None:
        """`recompute` is for each layer of the whole model, or empty."""
        for layer, block in zip(self._layers, self.each_block(), strict=True):
            block.recompute = recompute[layer] if recompute else "none"
            if compiles:
                block.compile_parts()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """From tokens to what `context` reads out; between parts, hidden states."""
        if self.embedding is not None:
            x = self.embedding(x, self.dtype, context)
        for block in self.blocks:
            x = block(x, context)
        if self.norm is None:
            return x
        head = self.head or self.embedding
        assert head is not None
        return context.read_out(self.norm(x), head.as_head())
