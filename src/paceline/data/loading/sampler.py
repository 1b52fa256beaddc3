"""Choose each step's examples, starting from a run's position in its data."""

import dataclasses
import itertools
import math
import operator
import sys
from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from paceline.data.loading.blend import Blend
from paceline.data.loading.datasets import Source
from paceline.spec.settings.sections import TrainingSettings


class DataPosition(BaseModel, frozen=True):
    """How far a run is into its data."""

    step: int = 0
    examples: int = 0
    tokens: float = 0
    """The tokens so far, as `training.tokens` counts them."""
    cursors: dict[str, int] = {}
    """The number of examples taken from each source, by its `key`."""


class BatchSampler:
    """A step's example indices are a pure function of the step. Nothing here ever changes."""

    def __init__(
        self, sources: Sequence[Source], blend: Blend, training: TrainingSettings, at: DataPosition
    ) -> None:
        """Each source resumes from its cursor in `at`. A mixture's new source starts at 0."""
        self._sources, self.blend, self._training = sources, blend, training
        self._spent = (at.step, at.tokens) if at.tokens else (0, 0.0)
        """(step, tokens counted against the budget up to that step)."""
        self.order = dataclasses.replace(
            sources[0].order,
            size=sum(each.order.size for each in sources),
            held_out=sum(each.order.held_out for each in sources),
            max_steps=self._last_step(),
            epochs=training.epochs,
            steps_done=at.step,
            examples_done=at.examples,
        )
        """The order that sets the run's length. Examples come from each source's own order."""
        self.steps, self.batch_size = self.order.steps, self.order.batch_size
        unknown = 0 if sources[0].name else at.examples
        blended = zip(sources, blend.taken(at.step, self.batch_size), strict=True)
        self._shifts = [at.cursors.get(each.key, unknown) - taken for each, taken in blended]
        """How much more of each source the earlier steps took than these settings would have."""

    def resumed(self, at: DataPosition) -> "BatchSampler":
        return BatchSampler(self._sources, self.blend, self._training, at)

    def examples_at_fork(self, parent: DataPosition) -> int:
        """The examples that a fork counts as done. Data other than the parent's starts at 0."""
        name, key = self._sources[0].name, self._sources[0].key
        if name or parent.cursors.keys() <= {key}:
            return parent.examples
        return parent.cursors.get(key, 0)

    def position_after(self, step: int) -> DataPosition:
        tokens = self._spent[1] + sum(
            each * max(min(stop, step + 1) - first, 0) for first, stop, each in self._stages()
        )
        cursors = {each.key: span.stop for each, span in self._spans(step)}
        examples = self.order.positions(step).stop
        return DataPosition(step=step, examples=examples, tokens=tokens, cursors=cursors)

    def epochs(self, step: int) -> dict[str, float]:
        """The epochs of each of a mixture's sources, up to this step."""
        return {x.name: span.stop / x.order.per_epoch for x, span in self._spans(step) if x.name}

    def indices(self, step: int) -> list[int]:
        """The indices of the step's examples in `Datasets.train`, source after source."""
        return [index for each, span in self._spans(step) for index in each.at(span)]

    def counts(self, step: int) -> dict[str, int]:
        """How many of the step's examples each of a mixture's sources gives."""
        return {each.name: len(span) for each, span in self._spans(step) if each.name}

    def indices_after(self, step: int) -> Iterator[int]:
        """Every index that later steps use. Any two epochs' positions hold a whole epoch."""
        firsts, lasts = self._spans(step + 1), self._spans(self.steps)
        for (each, first), (_, last) in zip(firsts, lasts, strict=True):
            yield from each.at(range(first.start, last.stop)[: 2 * each.order.per_epoch])

    def _last_step(self) -> int | None:
        training = self._training
        if not training.tokens:
            return training.steps
        last, left = self._spent[0], max(training.tokens - self._spent[1], 0)
        for first, stop, each in self._stages():
            last = first - 1 + math.ceil(left / each - 1e-6)
            if last < stop:
                break
            left -= each * (stop - first)
        return min(last, training.steps or last)

    def _stages(self) -> Iterator[tuple[int, int, float]]:
        """(first step, stop, mean tokens per step) for each coming period of constant weights."""
        blend, start = self.blend, self._spent[0] + 1
        means = [each.corpus.tokens / len(each.corpus) for each in self._sources]
        later = [each for each in blend.firsts if each > start]
        for first, stop in itertools.pairwise([start, *later, sys.maxsize]):
            weights = blend.weights_at(first)
            mean = sum(map(operator.mul, means, weights)) / sum(weights)
            yield first, stop, blend.batch_size * mean

    def _spans(self, step: int) -> list[tuple[Source, range]]:
        """The step's positions in each source's concatenated epochs."""
        starts, stops = (self.blend.taken(step, n) for n in (0, len(self.order.positions(step))))
        spans = zip(self._sources, self._shifts, starts, stops, strict=True)
        return [(each, range(shift + start, shift + stop)) for each, shift, start, stop in spans]
