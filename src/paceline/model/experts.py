"""A mixture of experts in place of the feed-forward layer. No token is ever dropped."""

from functools import partial

import torch
from torch import Tensor, nn

from paceline.kernels.float8 import MULTIPLE
from paceline.kernels.grouped import grouped_linear
from paceline.kernels.routing import permute, route, unpermute
from paceline.model.balance import Balance
from paceline.model.context import Context
from paceline.model.layers import Linear
from paceline.model.pieces import Piece, Weighted
from paceline.runtime.compat import outside_compiler
from paceline.spec.architecture import Architecture
from paceline.spec.shape import ExpertShape


class Experts(Weighted):
    gate_up: nn.Parameter
    down: nn.Parameter

    def __init__(self, prefix: str, shape: ExpertShape, hidden_size: int) -> None:
        super().__init__()
        gate, up, down = shape.projection_names
        paths = [f"{prefix}.experts.{expert}" for expert in range(shape.count)]
        inward, outward = (shape.width, hidden_size), (hidden_size, shape.width)
        names = [f"{path}.{name}.weight" for path in paths for name in (gate, up)]
        self.declare("gate_up", [Piece.whole(name, inward, "normal") for name in names])
        self.declare("down", [Piece.whole(f"{p}.{down}.weight", outward, "normal") for p in paths])

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor | None, context: Context) -> Tensor:
        """For each token, the sum of its (tokens, top_k) `chosen` experts' results by `shares`."""
        float8, sink, packing = context.float8, context.block_sink, self.packings.get
        routes = route(chosen, len(self.pieces["down"]), MULTIPLE if float8 else 1)
        ends = routes.counts.cumsum(0, dtype=torch.int32)
        layer = partial(grouped_linear, ends=ends, sink=sink, float8=float8)
        gate_up = layer(permute(x, routes), self.gate_up, packing=packing("gate_up"))
        results = layer(gate_up, self.down, gated=True, packing=packing("down"))
        return unpermute(results, routes, shares)


class Mixture(nn.Module):
    def __init__(self, prefix: str, shape: Architecture, layer: int) -> None:
        super().__init__()
        assert shape.experts is not None
        self._shape, self._layer = shape.experts, layer
        prefix = f"{prefix}.{shape.experts.module_name}"
        self.router = Linear(prefix, {"gate": shape.experts.count}, shape.hidden_size, bias=False)
        self.router.is_exact = True  # a small error would send a token to another expert
        self.experts: nn.Module = Experts(prefix, shape.experts, shape.hidden_size)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        top_k = self._shape.top_k
        probabilities = self.router(x, context).softmax(1, dtype=torch.float32)
        chosen = probabilities.detach().topk(top_k, 1).indices
        if context.balance is not None:
            probabilities = self._balanced(context.balance, probabilities, chosen)
        shares = probabilities.gather(1, chosen)
        if self._shape.renormalize:
            shares = shares / shares.sum(1, keepdim=True)
        y: Tensor = self.experts(x, chosen, shares, context)
        return y

    @outside_compiler  # or each layer would be compiled by itself, for its number
    def _balanced(self, balance: Balance, probabilities: Tensor, chosen: Tensor) -> Tensor:
        return balance(self._layer, probabilities, chosen)

    def finish(self, y: Tensor, context: Context) -> Tensor:
        """`forward` has done it all, as the backward pass needs the last matmul's results too."""
        return y
