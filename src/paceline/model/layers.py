"""The layers that own weights."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from paceline.kernels.embedding import embedding
from paceline.kernels.glu import swiglu
from paceline.kernels.linear import Adapters, linear
from paceline.kernels.loss import Head, TrainedRows
from paceline.kernels.norm import add_rms_norm
from paceline.model.context import Context
from paceline.model.pieces import NEW_ROWS, Piece, Weighted
from paceline.spec.settings.sections import LoraSettings


class Linear(Weighted):
    """One or more linear layers that share their input, merged into one matmul."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_a: nn.Parameter
    lora_b: nn.Parameter

    def __init__(self, prefix: str, outputs: Mapping[str, int], inputs: int, bias: bool) -> None:
        super().__init__()
        self._prefix, self._sizes, self._inputs = prefix, dict(outputs), inputs
        self._adapted: list[str] = []
        self._scale = 0.0
        self.uses_adapters = True
        self.is_exact = False
        """Never in float8, and never packed."""
        weights = {f"{prefix}.{name}.weight": (size, inputs) for name, size in outputs.items()}
        self.declare("weight", [Piece.whole(*each, "normal") for each in weights.items()])
        self.register_parameter("bias", None)
        if bias:
            biases = {f"{prefix}.{name}.bias": (size,) for name, size in outputs.items()}
            self.declare("bias", [Piece.whole(*each, "zeros") for each in biases.items()])

    def adapt(self, lora: LoraSettings, targets: Collection[str]) -> None:
        """Give each targeted layer an adapter of its own, under the name that PEFT gives it."""
        self._adapted = [name for name in self._sizes if name in targets]
        self._scale = lora.scale
        a, b = [], []
        for name in self._adapted:
            path = f"{self._prefix}.{name}"
            a.append(Piece.whole(f"{path}.lora_A.weight", (lora.rank, self._inputs), "uniform"))
            b.append(Piece.whole(f"{path}.lora_B.weight", (self._sizes[name], lora.rank), "zeros"))
        if self._adapted:
            self.declare("lora_a", a)
            self.declare("lora_b", b)

    def forward(self, x: Tensor, context: Context, gated: bool = False) -> Tensor:
        if context.adapt is not None:
            x = swiglu(x) if gated else x
            y = linear(x, self.weight, self.bias, packing=self.packings.get("weight"))
            context.adapt(self, x, y)
            return y
        adapters = None
        if self._adapted and self.uses_adapters:
            outputs = self.outputs()
            adapted = [outputs[name] for name in self._adapted]
            adapters = Adapters(self.lora_a, self.lora_b, adapted, self._scale)
        return linear(
            x,
            self.weight,
            self.bias,
            adapters,
            gated=gated,
            sink=context.block_sink,
            packing=self.packings.get("weight"),
            float8=None if self.is_exact else context.float8,
        )

    def outputs(self) -> dict[str, slice]:
        """The columns of the result that belong to each of the merged layers."""
        outputs, start = {}, 0
        for name, piece in zip(self._sizes, self.pieces["weight"], strict=True):
            outputs[name] = slice(start, start := start + piece.shape[0])
        return outputs


class RmsNorm(Weighted):
    weight: nn.Parameter

    def __init__(self, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.declare("weight", [Piece.whole(f"{name}.weight", (width,), "ones")])

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        return add_rms_norm(x, residual, self.weight, self.eps)


class Vocabulary(Weighted):
    """A row for each token: the embedding, the output layer, or both when they are tied."""

    weight: nn.Parameter
    new_rows: nn.Parameter | None

    def __init__(self, name: str, shape: tuple[int, int], pad_token_id: int | None = None) -> None:
        super().__init__()
        self.pad_token_id = pad_token_id
        self.declare("weight", [Piece.whole(f"{name}.weight", shape, "normal")])
        self.register_parameter("new_rows", None)

    def adapt(self, ids: tuple[int, ...]) -> None:
        """Train these tokens' rows, in a parameter of their own."""
        (table,) = self.pieces["weight"]
        name, shape = table.name.removesuffix(".weight") + NEW_ROWS, (len(ids), table.shape[1])
        self.declare("new_rows", [replace(Piece.whole(name, shape, "normal"), token_ids=ids)])

    def forward(self, tokens: Tensor, dtype: torch.dtype, context: Context) -> Tensor:
        rows = embedding(tokens, self.weight, self.pad_token_id, context.sink).to(dtype)
        if self.new_rows is None:
            return rows
        places = torch.full_like(tokens, -1)
        for first, own in self._runs():
            shifted = tokens + (own.start - first)
            places = shifted.where((own.start <= shifted) & (shifted < own.stop), places)
        new = embedding(places.clamp(0), self.new_rows, None, context.sink).to(dtype)
        return new.where((places >= 0)[:, None], rows)

    def as_head(self) -> Head:
        """The frozen table takes a copy of the trained rows, so that the logits are one matmul."""
        if self.new_rows is None:
            return Head(self.weight)
        trained = TrainedRows(self._runs(), self.new_rows)
        for here, own in trained.within(slice(0, len(self.weight))):
            self.weight.data[here] = self.new_rows.detach()[own]
        return Head(self.weight, trained=trained)

    def _runs(self) -> list[tuple[int, slice]]:
        ids, top = self.pieces["new_rows"][0].token_ids, self.pieces["weight"][0].region[0].start
        starts = [
            place for place, each in enumerate(ids) if not place or each != ids[place - 1] + 1
        ]
        return [(ids[a] - top, slice(a, b)) for a, b in pairwise([*starts, len(ids)])]
