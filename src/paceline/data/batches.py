"""Pack examples into the micro-batches of one rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.data.dealing import deal
from paceline.data.shards import NO_TARGET, Example
from paceline.planner.flops import FlopCounter
from paceline.spec.layout import Layout


@dataclass(frozen=True)
class MicroBatch:
    """Documents laid end to end, with every index worked out on the host."""

    tokens: NDArray[np.int64]
    lengths: list[int]
    target_rows: NDArray[np.int64]
    """The positions that predict a target."""
    target_ids: NDArray[np.int64]
    filler: int
    """Tokens in a last document that is there only for its shape, and counts for nothing."""

    @classmethod
    def pack(cls, examples: Sequence[Example], multiple: int = 1) -> "MicroBatch":
        """Even an empty micro-batch gets a token, to take it through every module."""
        real = sum(len(example.tokens) for example in examples)
        filler = -real % multiple if real else multiple
        tokens = np.concatenate([*(e.tokens for e in examples), np.zeros(filler, np.int64)])
        labels = np.concatenate([*(e.labels for e in examples), np.full(filler, NO_TARGET)])
        lengths = [length for example in examples for length in example.lengths]
        rows = np.flatnonzero(labels != NO_TARGET)
        return cls(tokens, lengths + [filler] * bool(filler), rows, labels[rows], filler)


@dataclass(frozen=True)
class Batch:
    """One rank's part of a step, with the totals over all ranks."""

    micro_batches: list[MicroBatch]
    tokens: int
    targets: int
    flops: int
    own_flops: int = 0
    """Of this rank's hand."""


@dataclass(frozen=True)
class Batcher:
    """Every rank deals the whole step in the same way, so they need not talk."""

    flops: FlopCounter
    token_budget: int
    layout: Layout
    rank: int
    pads: bool = False
    """Whether the model gives each document a row of its own, as long as the longest."""
    speeds: Sequence[float] | None = None
    """Of the data ranks, if they are not all alike."""

    def __call__(self, examples: Sequence[Example], turn: int = 0) -> Batch:
        """The hands go round by `turn`, so that no rank always has the longest example."""
        sizes = [len(example.tokens) for example in examples]
        targets = [int(np.count_nonzero(example.labels != NO_TARGET)) for example in examples]
        costs = [self.flops(e.lengths, count) for e, count in zip(examples, targets, strict=True)]
        longest = max((max(each.lengths) for each in examples), default=0)
        room = [longest * len(each.lengths) for each in examples] if self.pads else sizes
        ranks = self.layout.data_ranks
        hands = deal(costs, room, ranks, self.token_budget, self.speeds)
        hand = hands[(self.layout.data_rank(self.rank) + turn * (not self.speeds)) % ranks]
        micro_batches = [
            MicroBatch.pack([examples[index] for index in indices], self.layout.token_ranks)
            for indices in hand
        ]
        own = sum(costs[index] for indices in hand for index in indices)
        return Batch(micro_batches, sum(sizes), sum(targets), sum(costs), own)
