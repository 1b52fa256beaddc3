"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from paceline.kernels.function import wide
from paceline.kernels.glu import glu
from paceline.model.forward_batch import ForwardBatch
from paceline.model.layers import Linear, RmsNorm
from paceline.model.slices import SlicedModule, slices_of
from paceline.spec.model.feed_forward import SWIGLU
from paceline.spec.model.mixers import GatedDeltaSpec
from paceline.spec.model.model import ModelSpec


class GatedDelta(SlicedModule):
    conv: nn.Parameter
    a_log: nn.Parameter
    dt_bias: nn.Parameter

    def __init__(self, prefix: str, spec: GatedDeltaSpec, model: ModelSpec) -> None:
        super().__init__()
        self._spec, others = spec, spec.others(prefix)
        linears = spec.linears(model.hidden_size).values()
        self.qkvz, self.gates, self.out = (Linear(prefix, each) for each in linears)
        self.norm = RmsNorm(others.pop("norm"), model.norm_eps)
        for name, param in others.items():
            self.declare(name, slices_of([param]))

    def forward(self, x: Tensor, batch: ForwardBatch) -> tuple[Tensor]:
        """(tokens, hidden) to (tokens, hidden)."""
        assert batch.recur is not None
        spec, exact = self._spec, wide(x.dtype)
        heads = self.a_log.shape[0] * spec.heads // spec.v_heads  # on this rank
        qkv, z, b, a = self._split(self.qkvz(x, batch.matmul), self.gates(x, batch.matmul), heads)
        # Each is rounded as it would be if FSDP had gathered it.
        conv, a_log, dt_bias = (each.to(x.dtype) for each in (self.conv, self.a_log, self.dt_bias))
        decay = a_log.to(exact).exp() * softplus(a.to(exact) + dt_bias)
        mixed = batch.recur(qkv, conv[:, 0], decay, b.sigmoid(), [heads, spec.head_dim, spec.v_dim])
        normed = self.norm(mixed.flatten(0, 1))[0].view(z.shape)
        return (self.out(glu(z, normed, SWIGLU), batch.matmul),)

    def _split(self, qkvz: Tensor, gates: Tensor, heads: int) -> tuple[Tensor, ...]:
        """The merged Q, K and V, the output's gate, and the logits of beta and of the decay."""
        spec = self._spec
        values = spec.v_heads // spec.heads * spec.v_dim  # for each key head
        if not spec.is_interleaved:
            sizes = [heads * (2 * spec.head_dim + values), heads * values]
            return *qkvz.split_with_sizes(sizes, 1), *gates.chunk(2, 1)
        sizes = [spec.head_dim, spec.head_dim, values, values]
        *qkv, z = (x.flatten(1) for x in qkvz.view(len(qkvz), heads, -1).split_with_sizes(sizes, 2))
        b, a = (x.flatten(1) for x in gates.view(len(gates), heads, -1).chunk(2, 2))
        return torch.cat(qkv, 1), z, b, a
