"""The loss on examples that are not trained on."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from paceline.data.loading.batches import Batcher
from paceline.data.loading.example import Example
from paceline.parallel.model import ParallelModel
from paceline.train.objectives import next_token

T = TypeVar("T")


@dataclass
class Losses:
    """Totals over some batches. The sums and the targets are by the name of their source."""

    sums: dict[str, float] = field(default_factory=dict)
    targets: Counter[str] = field(default_factory=Counter)
    examples: int = 0
    tokens: int = 0

    @property
    def loss(self) -> float:
        return sum(self.sums.values()) / (self.targets.total() or math.nan)

    @property
    def by_source(self) -> dict[str, float]:
        return {name: x / (self.targets[name] or math.nan) for name, x in self.sums.items() if name}


def ticking(batches: Iterable[T], tick: Callable[[], None]) -> Iterator[T]:
    """Give a sign of life after each."""
    for each in batches:
        yield each
        tick()


def losses_on(
    model: ParallelModel, batcher: Batcher, batches: Iterable[tuple[str, Sequence[Example]]]
) -> Losses:
    found = Losses()
    for name, examples in batches:
        batch = batcher(examples)
        mean = model.forward(batch.micro_batches, next_token(batch)).loss.item()
        found.sums[name] = found.sums.get(name, 0) + mean * batch.targets
        found.targets[name] += batch.targets
        found.examples, found.tokens = found.examples + len(examples), found.tokens + batch.tokens
    return found
