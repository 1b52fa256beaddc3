"""Count the floating-point operations of a training step.

A matmul with `n` weights takes `2n` operations a token. The backward pass repeats it once for
the input's gradient and, if the weights train, once more for theirs. Only work that the maths
needs is counted: the causal half of attention, and the output layer at target tokens.
"""

from collections import Counter
from collections.abc import Sequence

from paceline.planner.cost.matrices import block_matrices, table_weights
from paceline.spec.settings.sections import LoraSettings
from paceline.spec.shape import Shape


class FlopCounter:
    """The operations that one forward and backward pass spends on a document."""

    def __init__(self, shape: Shape, lora: LoraSettings) -> None:
        passes = 2 if lora.rank else 3
        blocks = [
            sum(
                2 * (passes * each.size * each.uses + 3 * each.adapter_size(shape, lora))
                for each in block_matrices(shape, has_experts).values()
            )
            for has_experts in (False, True)
        ]
        self._windows = shape.windows
        self._layers = [blocks[shape.has_experts(layer)] for layer in range(shape.n_layers)]
        self._per_token = sum(self._layers)
        self.per_target = 2 * passes * table_weights(shape)
        # Scores and values are two matmuls forward, and four backward.
        self._per_pair = 2 * 3 * shape.n_heads * score_channels(shape)
        self._layers_by_window = Counter(shape.windows)

    def __call__(self, lengths: Sequence[int], targets: int, is_forked: bool = False) -> int:
        """For documents with so many targets in all. If forked, the others continue the first."""
        shared = lengths[0] if is_forked else 0
        pairs = sum(self._attended_pairs(shared + length) for length in lengths[is_forked:])
        pairs -= (len(lengths) - 2) * self._attended_pairs(shared)
        return targets * self.per_target + sum(lengths) * self._per_token + pairs * self._per_pair

    def by_layer(self, length: int) -> list[int]:
        """For one document, without the output layer."""
        return [
            length * per_token + visible_pairs(length, window) * self._per_pair
            for per_token, window in zip(self._layers, self._windows, strict=True)
        ]

    def _attended_pairs(self, length: int) -> int:
        return sum(
            visible_pairs(length, window) * n for window, n in self._layers_by_window.items()
        )


def score_channels(shape: Shape) -> int:
    """The channels of a head's keys and of its values, together."""
    return 2 * shape.head_dim + (shape.latent.rope_dim if shape.latent else 0)


def visible_pairs(length: int, window: int | None) -> int:
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach
