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
    """(outputs, inputs) of each linear layer in a block."""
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


class FlopCounter:
    """The operations that one forward and backward pass spends on a document."""

    def __init__(self, architecture: Architecture, lora: LoraSettings) -> None:
        passes = 2 if lora.rank else 3
        shapes = linear_shapes(architecture)
        weights = sum(outputs * inputs for outputs, inputs in shapes.values())
        adapters = sum(lora.rank * sum(shapes[name]) for name in lora.targets or shapes)
        self._per_token = 2 * architecture.n_layers * (passes * weights + 3 * adapters)
        self._per_target = 2 * passes * architecture.vocab_size * architecture.hidden_size
        # Scores and values are two matmuls forward, and four backward.
        self._per_pair = 2 * 6 * architecture.n_heads * architecture.head_dim
        self._layers_by_window = Counter(architecture.windows)

    def __call__(self, lengths: Iterable[int], targets: int) -> int:
        """For documents of these lengths, which hold so many targets in all."""
        return targets * self._per_target + sum(
            length * self._per_token + self._attended_pairs(length) * self._per_pair
            for length in lengths
        )

    def _attended_pairs(self, length: int) -> int:
        pairs = 0
        for window, layers in self._layers_by_window.items():
            reach = min(length, window or length)
            pairs += layers * (reach * (reach + 1) // 2 + (length - reach) * reach)
        return pairs
