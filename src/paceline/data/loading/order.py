"""Which examples make up step n: a pure function of the data's size, the seed and n."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Bits = Any  # an integer, or an array of uint64

_ROUNDS, _ALL_BITS = 8, (1 << 64) - 1
_FEW = 16  # values, which are quicker one by one than as an array
_SPLIT, _EPOCH, _BLOCKS = 0, 1, 2  # keep the uses of one seed apart
BLOCK_TOKENS, WINDOW_BLOCKS = 1 << 21, 64


def permute(positions: NDArray[np.int64], size: int, *key: int) -> NDArray[np.int64]:
    """Map positions through a keyed shuffle of `range(size)`, without building the shuffle.

    A Feistel network permutes the next power of four. Applying it again to any result that is too
    large ("cycle walking") makes that a permutation of the smaller range.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    keys: list[int] = np.random.SeedSequence(key).generate_state(_ROUNDS, np.uint64).tolist()
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending) > _FEW:
        values[pending] = _feistel(values[pending], half, keys)
        pending = pending[values[pending] >= size]
    for place in pending:
        value = _feistel(int(values[place]), half, keys)
        while value >= size:
            value = _feistel(value, half, keys)
        values[place] = value
    return values.astype(np.int64)


def _feistel(x: _Bits, half: int, keys: Sequence[int]) -> _Bits:
    mask = (1 << half) - 1
    left, right = x >> half, x & mask
    for key in keys:
        left, right = right, left ^ (_mix(right ^ key) & mask)
    return (left << half) | right


def _mix(x: _Bits) -> _Bits:
    """The finalizer of SplitMix64: every input bit affects every output bit."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 & _ALL_BITS
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB & _ALL_BITS
    return x ^ (x >> 31)


@dataclass(frozen=True)
class ExampleOrder:
    """Shuffled epochs, concatenated and split into batches."""

    size: int
    """Examples in the corpus, the held-out ones included."""
    held_out: int
    batch_size: int
    seed: int
    max_steps: int | None = None
    epochs: float | None = None
    steps_done: int = 0
    examples_done: int = 0
    """Where a resumed run continues. The batches until then may have had another size."""
    block: int = 0
    """The size of a block of adjacent examples, in a corpus too large to read at random; or 0."""

    @property
    def per_epoch(self) -> int:
        return self.size - self.held_out

    @property
    def steps(self) -> int:
        return self.steps_done + -(-max(self.total - self.examples_done, 0) // self.batch_size)

    def examples(self, step: int) -> list[int]:
        """The examples of a step, counted from 1. Only the last batch of a run can be short."""
        return self.at(self.positions(step))

    def positions(self, step: int) -> range:
        """The positions of a step's examples in the concatenated epochs."""
        return range(self._after(step - 1), min(self._after(step), self.total))

    def at(self, positions: Sequence[int]) -> list[int]:
        epochs, places = np.divmod(np.array(positions, np.int64), self.per_epoch)
        for epoch in np.unique(epochs).tolist():
            now = epochs == epoch
            places[now] = self._shuffled(places[now], epoch)
        return self._split(places + self.held_out)

    def held_out_examples(self) -> list[int]:
        return self._split(np.arange(self.held_out))

    def _shuffled(self, places: NDArray[np.int64], epoch: int) -> NDArray[np.int64]:
        """Shuffle one epoch. With blocks: shuffle them, and the examples in each window of them."""
        if not self.block:
            return permute(places, self.per_epoch, self.seed, _EPOCH, epoch)
        width = self.block * WINDOW_BLOCKS
        windows, places = np.divmod(places, width)
        for window in np.unique(windows).tolist():
            now, size = windows == window, min(width, self.per_epoch - window * width)
            places[now] = permute(places[now], size, self.seed, _EPOCH, epoch, window)
        blocks, within = np.divmod(windows * width + places, self.block)
        is_whole = blocks < (whole := self.per_epoch // self.block)
        blocks[is_whole] = permute(blocks[is_whole], whole, self.seed, _BLOCKS, epoch)
        shuffled: NDArray[np.int64] = blocks * self.block + within
        return shuffled

    def _split(self, places: NDArray[np.int64]) -> list[int]:
        """The held-out examples are the first of one fixed shuffle, and the rest are trained on.

        With blocks, they are evenly spaced instead, so that neighbors stay neighbors.
        """
        stride = self.size // max(self.held_out, 1)
        if self.block and stride > 1:
            trained = places - self.held_out
            passed = np.minimum(trained // (stride - 1) + 1, self.held_out)
            places = np.where(trained < 0, places * stride, trained + passed)
        else:
            places = permute(places, self.size, self.seed, _SPLIT)
        indices: list[int] = places.tolist()
        return indices

    def _after(self, step: int) -> int:
        return self.examples_done + (step - self.steps_done) * self.batch_size

    @property
    def total(self) -> int:
        limits = [] if self.max_steps is None else [self._after(self.max_steps)]
        if self.epochs is not None or not limits:
            limits.append(max(round((self.epochs or 1) * self.per_epoch), 1))
        return min(limits)
