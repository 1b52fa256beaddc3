"""Pipeline schedules as plain data: for each rank, the actions that it takes, in order.

Stage s is on rank s % ranks. A backward pass is one action, or two: the gradient of the stage's
input, which the stage before waits for, and later those of its weights, which nobody does.
"""

from enum import StrEnum
from functools import lru_cache
from itertools import chain, zip_longest
from typing import NamedTuple


class Pass(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    INPUT_GRADIENT = "I"
    WEIGHT_GRADIENT = "W"


class Action(NamedTuple):
    stage: int
    kind: Pass
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.micro_batch}"


Schedule = list[list[Action]]


@lru_cache(maxsize=16)
def make_schedule(ranks: int, micro_batches: int, chunks: int = 1, split: bool = False) -> Schedule:
    """1F1B; interleaved with `chunks` stages on a rank; and zero-bubble if the backward is `split`.

    Each rank runs some forward passes to fill the pipeline, then a forward and a backward in turn
    (arXiv 2104.04473). Zero-bubble is ZB-H1 of arXiv 2401.10241: rank r holds r weight gradients
    back, which brings its memory up to that of rank 0, and fills the drain with them.
    """
    groups = _groups(micro_batches, ranks) if chunks > 1 else [range(micro_batches)]
    order = [(chunk, each) for group in groups for chunk in range(chunks) for each in group]
    backward, schedule = Pass.INPUT_GRADIENT if split else Pass.BACKWARD, []
    for rank in range(ranks):
        stages = range(rank, ranks * chunks, ranks)
        forwards = [Action(stages[chunk], Pass.FORWARD, each) for chunk, each in order]
        backwards = [Action(stages[-1 - chunk], backward, each) for chunk, each in order]
        weights = [Action(s, Pass.WEIGHT_GRADIENT, each) for s, _, each in backwards if split]
        warm_up = _warm_up(rank, ranks, micro_batches, chunks)
        turns = zip_longest(forwards[warm_up:], backwards, [*[None] * rank, *weights])
        schedule.append([*forwards[:warm_up], *filter(None, chain.from_iterable(turns))])
    return schedule


def peak_in_flight(rank: int, ranks: int, micro_batches: int, chunks: int, split: bool) -> int:
    """The most forward passes, each through one stage, whose activations a rank holds at once."""
    held = _warm_up(rank, ranks, micro_batches, chunks) + 1 + rank * split
    return min(held, micro_batches * chunks)


def _warm_up(rank: int, ranks: int, micro_batches: int, chunks: int) -> int:
    later_ranks, first_group = ranks - 1 - rank, -(-micro_batches // max(micro_batches // ranks, 1))
    return later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * first_group


def _groups(micro_batches: int, ranks: int) -> list[range]:
    """Split micro-batches into interleaving groups, each with at least one for every rank."""
    count = max(micro_batches // ranks, 1)
    ends = [-(-micro_batches * number // count) for number in range(count + 1)]
    return list(map(range, ends, ends[1:]))
