"""A run's training and held-out examples."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from paceline.data.corpus import Corpus, load_corpus
from paceline.data.example import Example
from paceline.data.order import ExampleOrder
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
        self._settings = settings
        tokenizer = Tokenizer(model)
        self.seq_len = data.seq_len or min(DEFAULT_SEQ_LEN, architecture.max_positions)
        if self.seq_len > architecture.max_positions and not isinstance(architecture, Architecture):
            raise UserError(  # it may have a table of positions, which ends there
                f"--seq-len {self.seq_len} is past the {architecture.max_positions} positions "
                f"that {model.name} can be trained at."
            )

        def load(patterns: Sequence[str]) -> Corpus:
            return load_corpus(patterns, tokenizer, settings, self.seq_len, architecture.vocab_size)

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
        if self._settings.training.is_rl:
            return self._groups(1)
        stride, most = -(-len(self.train) // _SAMPLE_SIZE), self.seq_len
        sample = [self.train[index] for index in range(0, len(self.train), stride)]
        lengths, share = [x.lengths for x in sample], self.train.targets / self.train.tokens
        if self._settings.training.rows == "pairs":
            lengths, most = [each.forked().lengths for each in sample], 2 * most
            share = sum(sum(each.targets) for each in sample) / sum(map(sum, lengths))
        examples = Examples.like(len(self.order.positions(1)), lengths, share)
        longest = min(examples.longest * min(stride, 2), most)  # the sample may miss it
        return dataclasses.replace(examples, longest=longest)

    def ways_to_describe(self) -> Iterator[Examples]:
        """The best first. A group shares its prompt, unless memory has it cut into parts."""
        training = self._settings.training
        together = self._settings.rl.group_size if training.is_rl else 1
        while together > 1:
            if (examples := self._groups(together)).longest <= (
                training.micro_batch_tokens or math.inf
            ):
                yield examples
            together = -(-together // 2)
        yield self.describe()

    def _groups(self, together: int) -> Examples:
        """At their longest, with so many completions to each copy of the prompt."""
        rl, prompt = self._settings.rl, self.train.summary.longest_prompt
        each = (
            self.seq_len - prompt if rl.environment else min(rl.max_tokens, self.seq_len - prompt)
        )
        count = len(self.order.positions(1)) * -(-rl.group_size // together)
        tokens = prompt + together * each
        return Examples(count, tokens, tokens, prompt + each, together * each / tokens)

    def step(self, step: int) -> list[Example]:
        return [self.train[index] for index in self.order.examples(step)]

    @property
    def held_out_part(self) -> tuple[Corpus, Sequence[int]]:
        if self.eval:
            return self.eval, range(len(self.eval))
        return self.train, self.order.held_out_examples()

    def held_out(self, at_a_time: int) -> Iterator[list[Example]]:
        """Every held-out example once."""
        corpus, indices = self.held_out_part
        for start in range(0, len(indices), at_a_time):
            yield [corpus[index] for index in indices[start : start + at_a_time]]
