"""Grouped-query attention."""

from typing import Any

from torch import Tensor, nn

from paceline.kernels.qkv import split_qkv
from paceline.model.forward_batch import ForwardBatch
from paceline.model.layers import Linear, RmsNorm
from paceline.spec.model.layers import AttentionSpec
from paceline.spec.model.model import ModelSpec


class Attention(nn.Module):
    def __init__(self, prefix: str, spec: AttentionSpec, model: ModelSpec) -> None:
        super().__init__()
        linears = spec.linears(model.hidden_size)
        self._head_dim, self._window = spec.head_dim, spec.window
        # The kernels divide the scores by sqrt(head_dim), so any other scale goes into the queries.
        self._query_scale = spec.softmax_scale and spec.softmax_scale * spec.head_dim**0.5
        self.qkv = Linear(prefix, linears["qkv"])
        norms = [RmsNorm(f"{prefix}.{x}", n, model.norm_eps) for x, n in spec.norms().items()]
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None
        self.out = Linear(prefix, linears["out"])

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """(tokens, hidden) to (tokens, hidden)."""
        heads = self.qkv(x, batch.matmul).unflatten(1, (-1, self._head_dim))
        kv_heads = self.qkv.slices["weight"][1].shape[0] // self._head_dim  # on this rank
        norms: tuple[Any, ...] = ()
        if self.q_norm is not None and self.k_norm is not None:
            norms = self.q_norm.weight, self.k_norm.weight, self.q_norm.eps
        q, k, v = split_qkv(heads, kv_heads, batch.rotation, *norms)
        q = q if self._query_scale is None else q * self._query_scale
        y: Tensor = self.out(batch.attend(q, k, v, self._window).flatten(1), batch.matmul)
        return y
