"""The dense feed-forward layer."""

from collections.abc import Callable

from torch import Tensor, nn

from paceline.kernels.gradients import GradientSink
from paceline.model.forward_batch import ForwardBatch
from paceline.model.layers import Linear
from paceline.model.recompute import in_tiles
from paceline.spec.model.feed_forward import MlpSpec
from paceline.spec.model.model import ModelSpec


class Mlp(nn.Module):
    """It runs in two calls, so that activation checkpointing need not repeat the last matmul."""

    def __init__(self, prefix: str, spec: MlpSpec, model: ModelSpec) -> None:
        super().__init__()
        linears, self._activation = spec.linears(model.hidden_size), spec.activation
        self.gate_up, self.down = (Linear(prefix, x) for x in linears.values())
        self.tile_tokens: int | None = None
        """If set, `finish` does all the work, on this many tokens at a time."""
        self.reduce: Callable[[Tensor], Tensor] = lambda y: y
        """All-reduces the output under tensor parallelism."""

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """The first matmul: (tokens, hidden) to (tokens, 2 * width)."""
        gate_up: Tensor = x if self.tile_tokens else self.gate_up(x, batch.matmul)
        return gate_up

    def finish(self, inner: Tensor, batch: ForwardBatch) -> Tensor:
        """The activation and the last matmul, back to (tokens, hidden)."""
        if not self.tile_tokens:
            return self.reduce(self.down(inner, batch.matmul, self._activation))
        # A sink that defers its work would keep every tile.
        options = batch.matmul._replace(sink=batch.matmul.sink and GradientSink())

        def whole(tile: Tensor) -> Tensor:
            y: Tensor = self.down(self.gate_up(tile, options), options, self._activation)
            return y

        return self.reduce(in_tiles(whole, inner, self.tile_tokens, self.parameters()))
