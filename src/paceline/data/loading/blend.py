"""Data mixing: each source's position is a pure function of the weights, the skips and the step."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from paceline.spec.errors import UserError
from paceline.spec.settings.sections import SourceSettings


def split_by_weight(count: int, weights: Sequence[Fraction]) -> list[int]:
    """Split `count` by `weights`. Each source in turn takes its rounded share of what is left.

    So no source's number ever falls as the count grows, and none is ever far from its share.
    """
    numbers, left = [], sum(weights)
    for weight in weights:
        numbers.append(int(count * weight / left + Fraction(1, 2)) if weight else 0)
        count, left = count - numbers[-1], left - weight
    return numbers


@dataclass(frozen=True)
class Blend:
    batch_size: int
    firsts: list[int]
    """The steps at which the weights change, from 1 on."""
    weights: list[list[Fraction]]
    skips: Mapping[int, int]

    @classmethod
    def of(
        cls, sources: Sequence[SourceSettings], skips: Mapping[int, int], batch_size: int
    ) -> "Blend":
        firsts = sorted({1, *(step for each in sources for step in each.weight_from)})
        weights = [[_weight(each, step) for each in sources] for step in firsts]
        for step, some in zip(firsts, weights, strict=True):
            if not any(some):
                raise UserError(f"From step {step:,}, every weight of data.mixture is 0.")
        return cls(batch_size, firsts, weights, skips)

    def weights_at(self, step: int) -> list[Fraction]:
        return self.weights[bisect.bisect_right(self.firsts, step) - 1]

    def taken(self, step: int, examples: int) -> list[int]:
        """The examples taken from each source, after `examples` of `step`. Step 0 is the start."""
        totals, stops = [0] * len(self.weights[0]), [*self.firsts[1:], step + 1]
        for first, stop, weights in zip(self.firsts, stops, self.weights, strict=True):
            if first <= step:
                end = min(stop, step + 1)
                skipped = sum(n for at, n in self.skips.items() if first <= at < end)
                count = (min(stop, step) - first + skipped) * self.batch_size
                numbers = split_by_weight(count + examples * (step < stop), weights)
                totals = [total + number for total, number in zip(totals, numbers, strict=True)]
        return totals


def _weight(source: SourceSettings, step: int) -> Fraction:
    since = max((each for each in source.weight_from if each <= step), default=None)
    return Fraction(source.weight if since is None else source.weight_from[since])
