"""A mixture of experts in place of the feed-forward layer. No token is ever dropped."""

from functools import partial

import torch
from torch import Tensor, nn

from paceline.kernels.float8 import MULTIPLE
from paceline.kernels.grouped import grouped_linear
from paceline.kernels.routing import permute, route, unpermute
from paceline.model.balance import Balance
from paceline.model.forward_batch import ForwardBatch, MatmulOptions
from paceline.model.layers import Linear
from paceline.model.slices import SlicedModule, slices_of
from paceline.runtime.compat import disable_compile
from paceline.spec.model.layers import MoeSpec
from paceline.spec.model.model import ModelSpec
from paceline.spec.model.params import LinearSpec


class Experts(SlicedModule):
    """The experts' matrices, stacked along their rows for a grouped matmul."""

    gate_up: nn.Parameter
    down: nn.Parameter

    def __init__(self, prefix: str, gate_up: LinearSpec, down: LinearSpec) -> None:
        super().__init__()
        self.declare("gate_up", slices_of(gate_up.weights(prefix)))
        self.declare("down", slices_of(down.weights(prefix)))

    def forward(
        self, x: Tensor, chosen: Tensor, weights: Tensor | None, options: MatmulOptions
    ) -> Tensor:
        """Sum the outputs of each token's `chosen` experts by `weights`, both (tokens, top_k)."""
        float8, quantization = options.float8, self.quantizations.get
        routes = route(chosen, len(self.slices["down"]), MULTIPLE if float8 else 1)
        ends = routes.counts.cumsum(0, dtype=torch.int32)
        layer = partial(grouped_linear, ends=ends, sink=options.block_sink, float8=float8)
        gate_up = layer(permute(x, routes), self.gate_up, quantization=quantization("gate_up"))
        results = layer(gate_up, self.down, gated=True, quantization=quantization("down"))
        return unpermute(results, routes, weights)


class Moe(nn.Module):
    def __init__(self, prefix: str, spec: MoeSpec, model: ModelSpec) -> None:
        super().__init__()
        linears, self._spec, self._prefix = spec.linears(model.hidden_size), spec, prefix
        self.router = Linear(prefix, linears["router"])
        self.experts: nn.Module = Experts(prefix, linears["expert_up"], linears["expert_down"])

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """(tokens, hidden) to (tokens, hidden)."""
        probabilities = self.router(x, batch.matmul).softmax(1, dtype=torch.float32)
        chosen = probabilities.detach().topk(self._spec.top_k, 1).indices
        if batch.balance is not None:
            probabilities = self._balanced(batch.balance, probabilities, chosen)
        weights = probabilities.gather(1, chosen)
        if self._spec.renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        y: Tensor = self.experts(x, chosen, weights, batch.matmul)
        return y

    @disable_compile  # or each layer would be compiled by itself, for its name
    def _balanced(self, balance: Balance, probabilities: Tensor, chosen: Tensor) -> Tensor:
        return balance(self._prefix, probabilities, chosen)

    def finish(self, y: Tensor, batch: ForwardBatch) -> Tensor:
        """A no-op. `forward` runs the whole layer, as backward needs the last matmul's output."""
        return y
