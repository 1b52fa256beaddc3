"""Linear layers and norms."""

from collections.abc import Callable, Collection
from itertools import groupby

from torch import Tensor, nn

from paceline.kernels.glu import merged_glu
from paceline.kernels.linear import Adapters, linear
from paceline.kernels.norm import add_rms_norm
from paceline.kernels.quantization import values_of
from paceline.model.forward_batch import MatmulOptions
from paceline.model.request_adapters import Factors
from paceline.model.slices import SlicedModule, slices_of
from paceline.spec.model.feed_forward import Activation
from paceline.spec.model.params import LinearSpec, ParamSpec
from paceline.spec.settings.sections import LoraSettings


class Linear(SlicedModule):
    """One or more linear modules that share their input, merged into one matmul."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_a: nn.Parameter
    lora_b: nn.Parameter

    def __init__(self, prefix: str, spec: LinearSpec) -> None:
        super().__init__()
        self.tp_dim, self.allows_float8 = spec.tp_dim, spec.role == "matrix"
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

    def forward(
        self, x: Tensor, options: MatmulOptions, activation: Activation | None = None
    ) -> Tensor:
        """(tokens, inputs) to (tokens, outputs). An `activation` is first applied to `x`."""
        quantization = self.quantizations.get("weight")
        if options.adapters is not None:
            x = merged_glu(x, activation) if activation else x
            y = linear(x, self.weight, self.bias, quantization=quantization)
            options.adapters(self, x, y)
            return y
        adapters = None
        if self._adapted:
            adapters = Adapters(self.lora_a, self.lora_b, self._adapted_columns(), self._scale)
        return linear(
            x,
            self.weight,
            self.bias,
            adapters,
            activation=activation,
            sink=options.block_sink,
            quantization=quantization,
            float8=options.float8 if self.allows_float8 else None,
        )

    def matrices(
        self, like: Tensor, options: MatmulOptions
    ) -> tuple[Tensor, list[tuple[slice, Factors]]]:
        """Its weight in the type of `like`, and the LoRA factors for each run of rows that has any.

        This is for a layer of one module that the engine multiplies by in another order.
        """
        runs = options.adapters.runs if options.adapters else []
        terms = [(rows, own[self].like(like)) for rows, own in runs if self in own]
        if self._adapted:
            a, b = (values_of(each, None, like).T for each in (self.lora_a, self.lora_b))
            terms = [(slice(None), Factors(a, b * self._scale))]
        return values_of(self.weight, self.quantizations.get("weight"), like), terms

    def _adapted_columns(self) -> list[slice]:
        """The columns of the output that each adapter adds to."""
        columns, stop = [], 0
        for name, slices in groupby(self.slices["weight"], lambda each: each.name):
            start, stop = stop, stop + sum(each.shape[0] for each in slices)
            columns += [slice(start, stop)] if name in self._adapted else []
        return columns


class RmsNorm(SlicedModule):
    """RMSNorm with the gain `weight + offset`. Without a `param`, it passes its input on."""

    weight: nn.Parameter | None

    def __init__(self, param: ParamSpec | None, eps: float, offset: float = 0.0) -> None:
        super().__init__()
        self.eps, self.offset = eps, offset
        self.mean_over_ranks: Callable[[Tensor], Tensor] | None = None
        """Set by tensor parallelism, if each rank has only some of the channels."""
        self.register_parameter("weight", None)
        if param is not None:
            self.declare("weight", slices_of([param._replace(init=1 - offset)]))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum, each (tokens, width)."""
        if self.weight is not None and self.mean_over_ranks is None:
            return add_rms_norm(x, residual, self.weight, self.eps, self.offset)
        total = x if residual is None else x + residual
        if self.weight is None or self.mean_over_ranks is None:
            return total, total
        square = self.mean_over_ranks(total.float().square().mean(1, keepdim=True))
        gain = self.weight.to(x.dtype).float() + self.offset
        return (total * (square + self.eps).rsqrt() * gain).to(x.dtype), total
