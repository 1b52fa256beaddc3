"""A run's training and held-out examples."""

import dataclasses
from collections.abc import Iterator, Sequence

from paceline.data.corpus import Corpus, load_corpus
from paceline.data.order import ExampleOrder
from paceline.data.shards import Example
from paceline.data.tokenizer import Tokenizer
from paceline.planner.workload import Examples
from paceline.spec.architecture import Architecture, config_notices
from paceline.spec.errors import UserError
from paceline.spec.settings import DEFAULT_BATCH_SIZE, DEFAULT_SEQ_LEN, RunSettings
from paceline.spec.source import ModelSource

_SAMPLE_SIZE = 1024


class RunData:
    """Reads and checks all the data, so that any fault in it shows before step 1."""

    def __init__(self, settings: RunSettings, model: ModelSource) -> None:
        data, training, architecture = settings.data, settings.training, model.architecture
        if data.eval and data.holdout:
            raise UserError("Give --eval-data or data.holdout, not both.")
        self._model, self._warmup_steps = model, settings.optimizer.warmup_steps
        tokenizer = Tokenizer(model)
        self.seq_len = data.seq_len or min(DEFAULT_SEQ_LEN, architecture.max_positions)
        if self.seq_len > architecture.max_positions and not isinstance(architecture, Architecture):
            raise UserError(  # it may have a table of positions, which ends there
                f"--seq-len {self.seq_len} is past the {architecture.max_positions} positions "
                f"that {model.name} can be trained at."
            )

        def load(patterns: Sequence[str]) -> Corpus:
            return load_corpus(patterns, tokenizer, data, self.seq_len, architecture.vocab_size)

        self.train = load(data.train)
        self.new_template = (
            tokenizer.template_source() if self.train.summary.plain_template else None
        )
        """The chat template that a model without one is taught."""
        self.eval = load(data.eval) if data.eval else None
        held_out = max(round(data.holdout * len(self.train)), 1) if data.holdout else 0
        if held_out >= len(self.train):
            raise UserError(
                f"data.holdout = {data.holdout} leaves none of the {len(self.train)} examples "
                "to train on."
            )
        self.order = ExampleOrder(
            size=len(self.train),
            held_out=held_out,
            batch_size=training.batch_size or DEFAULT_BATCH_SIZE,
            seed=training.seed,
            max_steps=training.steps,
            epochs=training.epochs,
        )
        self.held_out_size = len(self.eval) if self.eval else held_out

    @property
    def notices(self) -> list[str]:
        held_out = self.eval.notices if self.eval else []
        notices = list(dict.fromkeys([*self.train.notices, *held_out]))
        if both := sorted(set(self.train.sources) & set(self.eval.sources if self.eval else ())):
            notices.append(f"{both[0]} is trained on too, so its loss is not a held-out one.")
        if self.seq_len > (context := self._model.architecture.max_positions):
            notices.append(
                f"--seq-len {self.seq_len} is past the model's context of {context} tokens."
            )
        if (self._warmup_steps or 0) > self.order.steps:
            notices.append(f"The run ends at step {self.order.steps}, before its warm-up does.")
        is_own = isinstance(self._model.architecture, Architecture)
        return [*(config_notices(self._model.config) if is_own else ()), *notices]

    def continue_from(self, step: int, examples: int) -> None:
        self.order = dataclasses.replace(self.order, steps_done=step, examples_done=examples)

    def describe(self) -> Examples:
        """What the examples are like, judged by an evenly spaced sample."""
        stride = -(-len(self.train) // _SAMPLE_SIZE)
        sample = [self.train[index] for index in range(0, len(self.train), stride)]
        share = self.train.targets / self.train.tokens
        batch_size = min(self.order.batch_size, len(self.order.examples(1)))
        examples = Examples.like(batch_size, [each.lengths for each in sample], share)
        longest = min(examples.longest * min(stride, 2), self.seq_len)  # the sample may miss it
        return dataclasses.replace(examples, longest=longest)

    def step(self, step: int) -> list[Example]:
        return [self.train[index] for index in self.order.examples(step)]

    def held_out(self, at_a_time: int) -> Iterator[list[Example]]:
        """Every held-out example once."""
        corpus = self.eval or self.train
        indices = range(len(corpus)) if self.eval else self.order.held_out_examples()
        for start in range(0, len(indices), at_a_time):
            yield [corpus[index] for index in indices[start : start + at_a_time]]
