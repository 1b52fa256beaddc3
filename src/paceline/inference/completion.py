"""A completion, and the engine's state for generating it."""

import math
from dataclasses import dataclass, field
from typing import Literal

from paceline.inference import sampling
from paceline.inference.grammar import Grammar
from paceline.inference.options import Sampling
from paceline.inference.sampling import Choice, Draw
from paceline.inference.scheduler import Sequence
from paceline.inference.text import TextStream
from paceline.inference.vocabulary import Vocabulary
from paceline.model.adapter_file import AdapterFile

Ending = Literal["stop", "length", "cancelled", "error"]


@dataclass(eq=False)
class Completion:
    """The text that was generated for a prompt. It grows until it has a `finish_reason`."""

    prompt: list[int]
    """The prompt's token ids."""
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    """The sampled token ids. They include any stop token, which `text` does not."""
    logprobs: list[float] = field(default_factory=list)
    """Each token's log-probability under the model's raw logits."""
    sampling_logprobs: list[float] = field(default_factory=list)
    """Each token's log-probability after the temperature, top-k, top-p and any schema."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """At each position, the likeliest ids and their log-probabilities, if `Sampling` asks."""
    cached_tokens: int = 0
    """How many of the prompt's tokens were in the cache already."""
    finish_reason: Ending | None = None
    error: str | None = None
    """What went wrong, if `finish_reason` is "error"."""


@dataclass(eq=False)
class RequestState:
    """The engine's side of a completion: how its next token is drawn, and when it ends."""

    completion: Completion
    sequence: Sequence
    sampling: Sampling
    seed: tuple[int, int]
    """The request's seed, and this completion's index among its `n`."""
    most_tokens: int
    vocabulary: Vocabulary
    stream: TextStream
    grammar: Grammar | None

    @classmethod
    def begin(
        cls,
        prompt: list[int],
        sampling: Sampling,
        seed: tuple[int, int],
        most_tokens: int,
        vocabulary: Vocabulary,
        is_reply: bool = True,
        adapter: AdapterFile | None = None,
        grammar: Grammar | None = None,
    ) -> "RequestState":
        sequence = Sequence(list(prompt), adapter, adapter.cost if adapter else 1)
        stream = TextStream(vocabulary.tokenizer.backend, [] if is_reply else prompt, sampling.stop)
        completion = Completion(prompt)
        return cls(completion, sequence, sampling, seed, most_tokens, vocabulary, stream, grammar)

    def draw(self) -> Draw:
        number = sampling.uniform(*self.seed, len(self.completion.tokens))
        return Draw(self.sampling, number, self.grammar.allowed() if self.grammar else None)

    def take(self, choice: Choice) -> None:
        completion = self.completion
        completion.cached_tokens = self.sequence.reused or 0
        if not math.isfinite(choice.logprob + choice.sampling_logprob):
            return self.end("error", "The model's output is not finite.")
        if self.grammar and (error := self.grammar.take(choice.token)):
            return self.end("error", f"The JSON schema cannot be followed: {error}.")
        self.sequence.tokens.append(choice.token)
        completion.tokens.append(choice.token)
        completion.logprobs.append(choice.logprob)
        completion.sampling_logprobs.append(choice.sampling_logprob)
        completion.top_logprobs.append(choice.top)
        is_eos = choice.token in self.vocabulary.stop_ids and not self.sampling.ignore_eos
        if is_eos:
            return self.end("stop")
        completion.text += self.stream.add(choice.token, self.vocabulary.hidden.get(choice.token))
        if self.stream.has_stopped or len(completion.tokens) == self.most_tokens:
            self.end("stop" if self.stream.has_stopped else "length")
        return None

    def end(self, reason: Ending, error: str | None = None) -> None:
        self.completion.text += self.stream.end()
        self.completion.finish_reason, self.completion.error = reason, error
