"""Pipeline schedules as plain data: for each rank, the actions that it takes, in order.

Stage s is on rank s % ranks. A backward pass is one action, or two: the gradient of the stage's
input, which the stage before waits for, and later those of its weights, which nobody does.
"""

from collections import deque
from enum import StrEnum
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


def make_schedule(ranks: int, micro_batches: int, chunks: int = 1, split: bool = False) -> Schedule:
    """1F1B; interleaved with `chunks` stages on a rank; and zero-bubble if the backward is `split`.

    Each rank runs some forward passes to fill the pipeline, then a forward and a backward in turn
    (arXiv 2104.04473). Zero-bubble is ZB-H1 of arXiv 2401.10241: rank r holds r weight gradients
    back, which brings its memory up to that of rank 0, and fills the drain with them.
    """
    groups = _groups(micro_batches, ranks) if chunks > 1 else [range(micro_batches)]
    order = [(chunk, each) for group in groups for chunk in range(chunks) for each in group]
    schedule = []
    for rank in range(ranks):
        later_ranks = ranks - 1 - rank
        warm_up = later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * len(groups[0])
        forwards = deque(Action(c * ranks + rank, Pass.FORWARD, each) for c, each in order)
        actions = [forwards.popleft() for _ in range(min(warm_up, len(order)))]
        held_back: deque[Action] = deque()
        for chunk, each in order:
            stage = (chunks - 1 - chunk) * ranks + rank
            if forwards:
                actions.append(forwards.popleft())
            actions.append(Action(stage, Pass.INPUT_GRADIENT if split else Pass.BACKWARD, each))
            if split:
                held_back.append(Action(stage, Pass.WEIGHT_GRADIENT, each))
            if len(held_back) > rank:
                actions.append(held_back.popleft())
        schedule.append([*actions, *held_back])
    return schedule


def _groups(micro_batches: int, ranks: int) -> list[range]:
    """A group goes through one chunk before the next. It needs a micro-batch for every rank."""
    count = max(micro_batches // ranks, 1)
    ends = [-(-micro_batches * number // count) for number in range(count + 1)]
    return list(map(range, ends, ends[1:]))
