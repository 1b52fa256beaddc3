"""A run's training and held-out examples."""

import dataclasses
import itertools
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from paceline.data.files.folders import Split
from paceline.data.files.readers import absolute
from paceline.data.loading.blend import Blend, share_out
from paceline.data.loading.example import Example
from paceline.data.loading.order import BLOCK_TOKENS, WINDOW_BLOCKS, ExampleOrder
from paceline.data.loading.place import Place
from paceline.data.store.cache import load_corpus
from paceline.data.store.corpus import Corpus
from paceline.data.store.store import Reading
from paceline.planner.workload import Examples
from paceline.spec.architecture import Architecture, config_notices
from paceline.spec.errors import UserError
from paceline.spec.model.source import ModelSource
from paceline.spec.settings.sections import DEFAULT_BATCH_SIZE, RunSettings

_SAMPLE_SIZE, _STEPS_AHEAD = 1024, 2


@dataclasses.dataclass
class _Source:
    """One of a mixture's, or the only one."""

    name: str
    corpus: Corpus
    first: int
    """The number of its first example among those of all."""
    order: ExampleOrder
    shift: int = 0
    """By how much the steps before a resume took more of it than these settings would have."""

    @property
    def key(self) -> str:
        """Text that is cut into other windows has another order, and is another source."""
        return f"{self.corpus.digest}/{len(self.corpus)}"

    def at(self, positions: Sequence[int]) -> list[int]:
        return [self.first + index for index in self.order.at(positions)]


class RunData:
    """Reads and checks all the data that is not prepared, so that a fault shows before step 1."""

    def __init__(self, settings: RunSettings, model: ModelSource, split: Split = "train") -> None:
        data, training = settings.data, settings.training
        _require_consistent(settings)
        self._model, self._settings, reading = model, settings, Reading(settings, model)
        self.tokenizer = reading.tokenizer
        batch_size = training.batch_size or DEFAULT_BATCH_SIZE
        self._blend = Blend.of([*data.sources.values()], data.skip, batch_size)
        corpora = {
            name: load_corpus(each.data, reading, split) for name, each in data.sources.items()
        }
        held = [load_corpus(data.eval, reading, "validation")] if data.eval else []
        self.seq_len = max(each.seq_len for each in (*corpora.values(), *held))
        corpora = {name: each.in_windows_of(self.seq_len) for name, each in corpora.items()}
        if len({each.digest for each in corpora.values()}) < len(corpora):
            raise UserError("Two sources of data.mixture hold the same data.")
        firsts = itertools.accumulate(map(len, corpora.values()), initial=0)
        self._sources = [
            _Source(name, corpus, first, self._order_of(corpus))
            for (name, corpus), first in zip(corpora.items(), firsts, strict=False)
        ]
        self.train = Corpus.joined([*corpora.values()])
        self.new_template = (
            reading.tokenizer.template_source() if self.train.summary.plain_template else None
        )
        """The chat template that a model without one is taught."""
        self.eval = held[0].in_windows_of(self.seq_len) if held else None
        _require_held_out(self.train, self.eval, data.patterns)
        held_out = sum(each.order.held_out for each in self._sources)
        self.held_out_size = len(self.eval) if self.eval else held_out
        self._spent = (0, 0.0)
        """A step, and the tokens of the budget until then."""
        self.order = dataclasses.replace(
            self._sources[0].order,
            size=len(self.train),
            held_out=held_out,
            max_steps=self._last_step(),
            epochs=training.epochs,
        )
        """It sets the run's length. A step's examples come from each source's own order."""
        self._reader = ThreadPoolExecutor(1, "reader")
        self._ahead: dict[int, Future[list[Example]]] = {}

    @property
    def notices(self) -> list[str]:
        held_out = self.eval.notices if self.eval else []
        notices = list(dict.fromkeys([*self.train.notices, *held_out]))
        if both := sorted(set(self.train.sources) & set(self.eval.sources if self.eval else ())):
            notices.append(f"{both[0]} is trained on too, so its loss is not a held-out one.")
        if self.seq_len > (context := self._model.architecture.max_positions):
            notices.append(
                f"--seq-len {self.seq_len} is past the model's context of {context} tokens. "
                "model.rope extends that."
            )
        if (self._settings.optimizer.warmup_steps or 0) > self.order.steps:
            notices.append(f"The run ends at step {self.order.steps}, before its warm-up does.")
        if epochs := self.epochs(self.order.steps):
            shown = ", ".join(f"{name} {each:.3g}" for name, each in epochs.items())
            notices.append(f"Epochs of each source by the end: {shown}.")
        is_own = isinstance(self._model.architecture, Architecture)
        return [*(config_notices(self._model.config) if is_own else ()), *notices]

    def continue_from(self, place: Place) -> None:
        """A source goes on where it was, under any name. A mixture's new one starts at 0."""
        step, examples = place.step, place.examples
        self._spent = (step, place.tokens) if place.tokens else (0, 0.0)
        self.order = dataclasses.replace(
            self.order, steps_done=step, examples_done=examples, max_steps=self._last_step()
        )
        unknown = 0 if self._settings.data.mixture else examples
        blended = self._blend.taken(step, self.order.batch_size)
        for each, taken in zip(self._sources, blended, strict=True):
            each.shift = place.cursors.get(each.key, unknown) - taken
        self._ahead = {}

    def examples_at_fork(self, parents: Place) -> int:
        """Other data than the parent's counts its own epochs."""
        key = self._sources[0].key
        if self._settings.data.mixture or parents.cursors.keys() <= {key}:
            return parents.examples
        return parents.cursors.get(key, 0)

    def place_after(self, step: int) -> Place:
        tokens = self._spent[1] + sum(
            each * max(min(stop, step + 1) - first, 0) for first, stop, each in self._stages()
        )
        cursors = {each.key: span.stop for each, span in self._spans(step)}
        examples = self.order.positions(step).stop
        return Place(step=step, examples=examples, tokens=tokens, cursors=cursors)

    def epochs(self, step: int) -> dict[str, float]:
        """Of a mixture's sources."""
        return {x.name: span.stop / x.order.per_epoch for x, span in self._spans(step) if x.name}

    def indices(self, step: int) -> list[int]:
        """Of the step's examples in `train`, source after source."""
        return [index for each, span in self._spans(step) for index in each.at(span)]

    def counts(self, step: int) -> dict[str, int]:
        """How many of those each of a mixture's sources has."""
        return {each.name: len(span) for each, span in self._spans(step) if each.name}

    def indices_after(self, step: int) -> Iterator[int]:
        """Of all that later steps use. Any two epochs' worth of positions hold a whole epoch."""
        firsts, lasts = self._spans(step + 1), self._spans(self.order.steps)
        for (each, first), (_, last) in zip(firsts, lasts, strict=True):
            yield from each.at(range(first.start, last.stop)[: 2 * each.order.per_epoch])

    def step(self, step: int) -> list[Example]:
        """The next few are read meanwhile."""
        self._ahead = {
            each: self._ahead.get(each) or self._reader.submit(self._read, each)
            for each in range(step, max(min(step + _STEPS_AHEAD, self.order.steps), step) + 1)
        }
        return self._ahead[step].result()

    @property
    def held_out_part(self) -> tuple[Corpus, Sequence[int]]:
        return self.eval or self.train, [n for some in self._held_out().values() for n in some]

    def held_out(self, at_a_time: int) -> Iterator[tuple[str, list[Example]]]:
        """Every held-out example once, with the name of its source."""
        corpus = self.eval or self.train
        for name, indices in self._held_out().items():
            for start in range(0, len(indices), at_a_time):
                yield name, [corpus[index] for index in indices[start : start + at_a_time]]

    def sample(self, size: int) -> list[Example]:
        """From all over a small source. Of a large one, some that step 1 would have fetched."""
        indices: list[int] = []
        counts = share_out(size, self._blend.weights_at(1))
        for each, count in zip(self._sources, counts, strict=True):
            total = len(each.corpus)
            stride = -(-total // max(count, 1))
            spread: Sequence[int] = range(each.first, each.first + total, stride)
            if self._settings.data.mixture:
                spread = [spread[n % len(spread)] for n in range(count)]
            indices += each.at(range(count)) if each.order.block else spread
        return [self.train[index] for index in indices]

    def describe(self) -> Examples:
        """What the examples are like, judged by a sample."""
        if self._settings.training.is_rl:
            return self._groups(1)
        sample, most = self.sample(_SAMPLE_SIZE), self.seq_len
        lengths, share = [x.lengths for x in sample], self.train.targets / self.train.tokens
        if self._settings.training.rows == "pairs":
            lengths, most = [each.forked().lengths for each in sample], 2 * most
        if self._settings.training.rows == "pairs" or self._settings.data.mixture:
            share = sum(sum(each.targets) for each in sample) / sum(map(sum, lengths))
        examples = Examples.like(len(self.order.positions(1)), lengths, share)
        is_all = len(self.train) <= _SAMPLE_SIZE and not self._settings.data.mixture
        longest = min(examples.longest * (1 if is_all else 2), most)  # the sample may miss it
        return dataclasses.replace(
            examples, longest=max(longest, self.train.summary.longest_chat * (not is_all))
        )

    def ways_to_describe(self) -> Iterator[Examples]:
        """The best first. A group shares its prompt, unless memory has it cut into parts."""
        together = self._settings.examples_per_row
        budget = self._settings.training.micro_batch_tokens or math.inf
        while together > 1:
            if (examples := self._groups(together)).longest <= budget:
                yield examples
            together = -(-together // 2)
        yield self.describe()

    def _groups(self, together: int) -> Examples:
        """At their longest, with so many completions to each copy of the prompt."""
        rl, prompt = self._settings.rl, self.train.summary.longest_prompt
        room = self.seq_len - prompt
        each = room if rl.environment else min(rl.max_tokens, room)
        count = len(self.order.positions(1)) * -(-rl.group_size // together)
        tokens = prompt + together * each
        return Examples(count, tokens, tokens, prompt + each, together * each / tokens)

    def _order_of(self, corpus: Corpus) -> ExampleOrder:
        share, size = self._settings.data.holdout, len(corpus)
        held_out = max(round(share * size), 1) if share else 0
        if held_out >= size:
            raise UserError(
                f"data.holdout = {share} leaves none of the {size} examples to train on."
            )
        is_large = corpus.tokens > BLOCK_TOKENS * WINDOW_BLOCKS
        block = max(BLOCK_TOKENS * size // corpus.tokens, 1) if is_large else 0
        seed = self._settings.training.seed
        return ExampleOrder(size, held_out, self._blend.batch_size, seed, block=block)

    def _last_step(self) -> int | None:
        training = self._settings.training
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
        """Spans of the steps to come, and the tokens of one by each source's mean example."""
        blend, start = self._blend, self._spent[0] + 1
        means = [each.corpus.tokens / len(each.corpus) for each in self._sources]
        later = [each for each in blend.firsts if each > start]
        for first, stop in itertools.pairwise([start, *later, sys.maxsize]):
            weights = blend.weights_at(first)
            mean = sum(map(operator.mul, means, weights)) / sum(weights)
            yield first, stop, blend.batch_size * mean

    def _spans(self, step: int) -> list[tuple[_Source, range]]:
        """The step's positions in each source's epochs, laid end to end."""
        starts, stops = (self._blend.taken(step, n) for n in (0, len(self.order.positions(step))))
        spans = zip(self._sources, starts, stops, strict=True)
        return [(each, range(each.shift + start, each.shift + stop)) for each, start, stop in spans]

    def _read(self, step: int) -> list[Example]:
        return [self.train[index] for index in self.indices(step)]

    def _held_out(self) -> dict[str, Sequence[int]]:
        if self.eval:
            return {"": range(len(self.eval))}
        return {x.name: [x.first + n for n in x.order.held_out_examples()] for x in self._sources}


def _require_held_out(train: Corpus, held: Corpus | None, patterns: Sequence[str]) -> None:
    """A glob or a folder may take the held-out file in too, unless the user has named it twice."""
    both = {*train.sources} & {*(held.sources if held else ())}
    if len(both) < len(train.sources) and (unmeant := both - {*map(absolute, patterns)}):
        raise UserError(
            f"{min(unmeant)} is held out, and --data takes it in too. Name the files to train on."
        )


def _require_consistent(settings: RunSettings) -> None:
    data, training = settings.data, settings.training
    if data.eval and data.holdout:
        raise UserError("Give --eval-data or data.holdout, not both.")
    if data.mixture and data.train:
        raise UserError("Give --data or data.mixture, not both.")
    if data.mixture and (training.epochs or not (training.steps or training.tokens)):
        raise UserError("A mixture has no one epoch. Give its length with --steps or --tokens.")
