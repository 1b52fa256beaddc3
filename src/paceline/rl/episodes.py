"""What the model wrote for a prompt, as the very tokens that it drew."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.data.formats.messages import Message
from paceline.data.loading.example import NO_TARGET, Example
from paceline.data.tokenization.questions import Prompt
from paceline.rl.sampler import Sampled


@dataclass
class Episode:
    tokens: list[int]
    """The prompt's, and then those of every turn."""
    drawn: list[int] = field(default_factory=list)
    """The places in `tokens` that the model filled."""
    log_probs: list[float] = field(default_factory=list)
    """The sampler's, of those."""
    messages: list[Message] = field(default_factory=list)
    """After the prompt."""
    is_cut_off: bool = False
    environment: bytes | None = None
    """Pickled, as the last turn left it."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """None where one does not apply."""
    failures: dict[str, str] = field(default_factory=dict)
    """By the reward or the environment that failed on it."""
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def completion_ids(self) -> list[int]:
        return [self.tokens[place] for place in self.drawn]

    def take(self, sampled: Sampled, text: str) -> None:
        self.drawn += range(len(self.tokens), len(self.tokens) + len(sampled.tokens))
        self.tokens += sampled.tokens
        self.log_probs += sampled.log_probs
        self.messages.append({"role": "assistant", "content": text})
        self.is_cut_off = not sampled.has_stopped

    def total_reward(self, weights: list[float]) -> float:
        """NaN if any part failed, or none applies."""
        parts = [] if self.failures else zip(weights, self.rewards.values(), strict=True)
        terms = [weight * reward for weight, reward in parts if reward is not None]
        return sum(terms) if terms else float("nan")


@dataclass
class Group:
    position: int
    prompt: Prompt
    episodes: list[Episode]
    setbacks: dict[str, str] = field(default_factory=dict)
    """How a reward failed on the whole group, though on none of its samples alone."""
    logged: list[tuple[str, float]] = field(default_factory=list)
    """What rewards gave `log_metric`."""


def as_example(episodes: list[Episode]) -> Example:
    """A document for each, whose targets are the drawn tokens."""
    tokens, labels = [], []
    for each in episodes:
        tokens.append(np.array(each.tokens, np.int64))
        labels.append(np.full(len(each.tokens), NO_TARGET, np.int64))
        labels[-1][np.array(each.drawn) - 1] = tokens[-1][each.drawn]
    return Example(np.concatenate(tokens), np.concatenate(labels), [len(x) for x in tokens])
