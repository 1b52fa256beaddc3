"""Count parameters, and the floating-point operations of a training step.

A matmul with `n` weights takes `2n` operations a token. The backward pass repeats it once for
the input's gradient and, if the weights train, once more for theirs. Only work that the maths
needs is counted: the causal half of attention, and the output layer at target tokens.
"""

from collections import Counter
from collections.abc import Iterable

from paceline.spec.architecture import Architecture
from paceline.spec.settings import LoraSettings


def linear_shapes(architecture: Architecture) -> dict[str, tuple[int, int]]:
    """(outputs, inputs) of each linear layer in a block without experts."""
    hidden, inner = architecture.hidden_size, architecture.intermediate_size
    queries = architecture.n_heads * architecture.head_dim
    keys = architecture.n_kv_heads * architecture.head_dim
    return {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
        "gate_proj": (inner, hidden),
        "up_proj": (inner, hidden),
        "down_proj": (hidden, inner),
    }


def active_weights(architecture: Architecture, layer: int) -> int:
    """The weights of a block that one token is multiplied by."""
    weights = sum(outputs * inputs for outputs, inputs in linear_shapes(architecture).values())
    if (experts := architecture.experts) and architecture.has_experts(layer):
        widths = 3 * (experts.top_k * experts.width - architecture.intermediate_size)
        weights += (widths + experts.count) * architecture.hidden_size
    return weights


class FlopCounter:
    """The operations that one forward and backward pass spends on a document."""

    def __init__(self, architecture: Architecture, lora: LoraSettings) -> None:
        passes, shapes = 2 if lora.rank else 3, linear_shapes(architecture)
        adapters = sum(lora.rank * sum(shapes[n]) for n in lora.targets or architecture.adaptable)
        self._windows = architecture.windows
        self._layers = [
            2 * (passes * active_weights(architecture, layer) + 3 * adapters)
            for layer in range(architecture.n_layers)
        ]
        self._per_token = sum(self._layers)
        self.per_target = 2 * passes * architecture.vocab_size * architecture.hidden_size
        # Scores and values are two matmuls forward, and four backward.
        self._per_pair = 2 * 6 * architecture.n_heads * architecture.head_dim
        self._layers_by_window = Counter(architecture.windows)

    def __call__(self, lengths: Iterable[int], targets: int) -> int:
        """For documents of these lengths, which hold so many targets in all."""
        return targets * self.per_target + sum(
            length * self._per_token + self._attended_pairs(length) * self._per_pair
            for length in lengths
        )

    def by_layer(self, length: int) -> list[int]:
        """For one document, without the output layer."""
        return [
            length * per_token + _pairs(length, window) * self._per_pair
            for per_token, window in zip(self._layers, self._windows, strict=True)
        ]

    def _attended_pairs(self, length: int) -> int:
        return sum(_pairs(length, window) * n for window, n in self._layers_by_window.items())


def _pairs(length: int, window: int | None) -> int:
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach
