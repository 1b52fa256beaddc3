"""Grouped-query attention."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.kernels.norm import rms_norm
from paceline.kernels.qkv import split_qkv
from paceline.kernels.rope import rotate
from paceline.model.forward_batch import ForwardBatch
from paceline.model.layers import Linear, RmsNorm
from paceline.model.slices import SlicedModule, slices_of
from paceline.spec.model.mixers import AttentionSpec
from paceline.spec.model.model import ModelSpec


class Attention(SlicedModule):
    sinks: nn.Parameter | None

    def __init__(self, prefix: str, spec: AttentionSpec, model: ModelSpec) -> None:
        super().__init__()
        self._spec, linears, others = spec, spec.linears(model.hidden_size), spec.others(prefix)
        # The kernels divide the scores by sqrt(head_dim), so any other scale goes into the queries.
        self._query_scale = round((spec.softmax_scale or 0) * spec.head_dim**0.5, 12) or 1
        self.qkv = Linear(prefix, linears["qkv"])
        self.q_norm, self.k_norm = (
            RmsNorm(others.get(name), model.norm_eps, model.norm_offset)
            for name in ("q_norm", "k_norm")
        )
        self.register_parameter("sinks", None)
        if spec.sinks:
            self.declare("sinks", slices_of([others["sinks"]]))
        self.out = Linear(prefix, linears["out"])

    def forward(self, x: Tensor, batch: ForwardBatch, *kv: Tensor) -> tuple[Tensor, ...]:
        """(tokens, hidden) to (tokens, hidden), followed by its keys and values if it stores them.

        `kv` are those of the storing layer, if this one reuses them.
        """
        spec, gate = self._spec, None
        heads = self.qkv(x, batch.matmul).unflatten(1, (-1, spec.head_dim))
        if spec.output_gate:
            count = self.qkv.slices["weight"][0].shape[0] // spec.head_dim
            both, rest = heads.split_with_sizes([count, heads.shape[1] - count], 1)
            q, gate = both.unflatten(1, (-1, 2)).unbind(2)
            heads = torch.cat([q, rest], 1)
        q, k, v = (self._queries(heads, batch), *kv) if kv else self._split(heads, batch)
        q = q if self._query_scale == 1 else q * self._query_scale
        sinks = None if self.sinks is None else self.sinks.to(x.dtype)
        mixed = batch.attend(q, k, v, spec.window, sinks)
        mixed = mixed if gate is None else mixed * gate.sigmoid()
        y = self.out(mixed.flatten(1), batch.matmul)
        return (y, k, v) if spec.kv_sharing == "store" else (y,)

    def _split(self, heads: Tensor, batch: ForwardBatch) -> tuple[Tensor, ...]:
        """Q, K and V from the projections' heads, with their norms and RoPE."""
        spec, norm = self._spec, self.q_norm
        kv_heads = self.qkv.slices["weight"][1].shape[0] // spec.head_dim  # on this rank
        if spec.k_as_v:
            heads = torch.cat([heads, heads[:, -kv_heads:]], 1)
        if spec.rope is not None and spec.qk_norm != "projection":
            norms: Any = (
                (norm.weight, self.k_norm.weight, norm.eps, norm.offset) if spec.qk_norm else ()
            )
            q, k, v = split_qkv(heads, kv_heads, batch.rotations[spec.rope], *norms)
        else:
            q, k, v = heads.split_with_sizes([heads.shape[1] - 2 * kv_heads, *[kv_heads] * 2], 1)
            q, k = (own(x.flatten(1))[0].view_as(x) for own, x in ((norm, q), (self.k_norm, k)))
            q, k = (q, k) if spec.rope is None else rotate(q, k, batch.rotations[spec.rope])
        return q, k, rms_norm(v, v.new_ones(spec.head_dim), norm.eps) if spec.v_norm else v

    def _queries(self, q: Tensor, batch: ForwardBatch) -> Tensor:
        norm, rope = self.q_norm, self._spec.rope
        q = q if norm.weight is None else rms_norm(q, norm.weight, norm.eps, norm.offset)
        return q if rope is None else rotate(q, q[:, :1].detach(), batch.rotations[rope])[0]
