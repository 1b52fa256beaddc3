"""The layers that own weights: linear layers, norms and embeddings."""

from collections.abc import Collection
from dataclasses import replace
from itertools import groupby, pairwise

import torch
from torch import Tensor, nn

from paceline.kernels.embedding import embedding
from paceline.kernels.glu import swiglu
from paceline.kernels.linear import Adapters, linear
from paceline.kernels.loss import Head, TrainedRows
from paceline.kernels.norm import add_rms_norm
from paceline.model.forward_batch import MatmulOptions
from paceline.model.slices import SlicedModule, TensorSlice, slices_of
from paceline.spec.model.params import LinearSpec, ParamSpec, norm_weight
from paceline.spec.settings.sections import LoraSettings


class Linear(SlicedModule):
    """One or more linear modules that share their input, merged into one matmul."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_a: nn.Parameter
    lora_b: nn.Parameter

    def __init__(self, prefix: str, spec: LinearSpec) -> None:
        super().__init__()
        self.tp_dim, self.uses_adapters = spec.tp_dim, True
        self.allows_float8 = spec.role != "router"  # whose rounding would reroute tokens
        self._matrices = dict(zip(spec.modules, spec.weights(prefix), strict=True))
        self._adapted: list[str] = []
        self._scale = 0.0
        self.declare("weight", slices_of(self._matrices.values()))
        self.register_parameter("bias", None)
        if spec.bias:
            self.declare("bias", slices_of(spec.biases(prefix)))

    def add_lora(self, lora: LoraSettings, targets: Collection[str]) -> None:
        """Give each module among `targets` an adapter of its own, as PEFT does."""
        chosen = [matrix for name, matrix in self._matrices.items() if name in targets]
        self._adapted, self._scale = [each.name for each in chosen], lora.scale
        if chosen:
            a, b = zip(*(each.lora(lora.rank) for each in chosen), strict=True)
            self.declare("lora_a", slices_of(a))
            self.declare("lora_b", slices_of(b))

    def forward(self, x: Tensor, options: MatmulOptions, gated: bool = False) -> Tensor:
        """(tokens, inputs) to (tokens, outputs). If `gated`, the input is `swiglu(x)`."""
        quantization = self.quantizations.get("weight")
        if options.apply_adapters is not None:
            x = swiglu(x) if gated else x
            y = linear(x, self.weight, self.bias, quantization=quantization)
            options.apply_adapters(self, x, y)
            return y
        adapters = None
        if self._adapted and self.uses_adapters:
            adapters = Adapters(self.lora_a, self.lora_b, self._adapted_columns(), self._scale)
        return linear(
            x,
            self.weight,
            self.bias,
            adapters,
            gated=gated,
            sink=options.block_sink,
            quantization=quantization,
            float8=options.float8 if self.allows_float8 else None,
        )

    def _adapted_columns(self) -> list[slice]:
        """The columns of the output that each adapter adds to."""
        columns, stop = [], 0
        for name, slices in groupby(self.slices["weight"], lambda each: each.name):
            start, stop = stop, stop + sum(each.shape[0] for each in slices)
            columns += [slice(start, stop)] if name in self._adapted else []
        return columns


class RmsNorm(SlicedModule):
    weight: nn.Parameter

    def __init__(self, module: str, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.declare("weight", slices_of([norm_weight(module, width)]))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum, each (tokens, width)."""
        return add_rms_norm(x, residual, self.weight, self.eps)


class Embedding(SlicedModule):
    """A (vocabulary, hidden) table: the embedding, the LM head, or both when they are tied."""

    weight: nn.Parameter
    token_rows: nn.Parameter | None

    def __init__(self, param: ParamSpec, pad_token_id: int | None = None) -> None:
        super().__init__()
        self.pad_token_id = pad_token_id
        self.declare("weight", slices_of([param]))
        self.register_parameter("token_rows", None)

    def add_token_rows(self, ids: tuple[int, ...]) -> None:
        """Train the rows of these tokens, in a parameter of their own."""
        rows = TensorSlice.whole(self.slices["weight"][0].param.token_rows(len(ids)))
        self.declare("token_rows", [replace(rows, token_ids=ids)])

    def forward(self, tokens: Tensor, dtype: torch.dtype, options: MatmulOptions) -> Tensor:
        """(tokens,) ids to (tokens, hidden). An id outside this rank's rows gives zeros."""
        (table,) = self.slices["weight"]
        own = table.region[0]
        if len(own) == table.param.shape[0]:
            return self._look_up(tokens, self.pad_token_id, dtype, options)
        pad = self.pad_token_id
        pad = pad - own.start if pad is not None and pad in own else None
        ids = tokens - own.start
        inside = ids.clamp(0, len(own) - 1)
        return self._look_up(inside, pad, dtype, options).masked_fill((inside != ids)[:, None], 0)

    def as_head(self) -> Head:
        """Return this table as an LM head. Trained rows are copied in, so that it is one matmul."""
        if self.token_rows is None:
            return Head(self.weight)
        trained = TrainedRows(self._runs(), self.token_rows)
        for here, own in trained.within(slice(0, len(self.weight))):
            self.weight.data[here] = self.token_rows.detach()[own]
        return Head(self.weight, trained=trained)

    def _look_up(
        self, ids: Tensor, pad: int | None, dtype: torch.dtype, options: MatmulOptions
    ) -> Tensor:
        rows = embedding(ids, self.weight, pad, options.sink).to(dtype)
        if self.token_rows is None:
            return rows
        places = torch.full_like(ids, -1)
        for first, own in self._runs():
            shifted = ids + (own.start - first)
            places = shifted.where((own.start <= shifted) & (shifted < own.stop), places)
        trained = embedding(places.clamp(0), self.token_rows, None, options.sink).to(dtype)
        return trained.where((places >= 0)[:, None], rows)

    def _runs(self) -> list[tuple[int, slice]]:
        """For each run of consecutive trained tokens: its first row here, and its trained rows."""
        ids, top = self.slices["token_rows"][0].token_ids, self.slices["weight"][0].region[0].start
        starts = [n for n, each in enumerate(ids) if not n or each != ids[n - 1] + 1]
        return [(ids[a] - top, slice(a, b)) for a, b in pairwise([*starts, len(ids)])]
