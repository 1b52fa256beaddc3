"""Describe a run's examples to the planner."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from paceline.data.loading.example import Example
from paceline.data.loading.loader import DataLoader
from paceline.data.loading.sampler import split_by_weight
from paceline.planner.workload import Examples
from paceline.spec.settings.sections import RunSettings

_SAMPLE_SIZE = 1024


def describe(data: DataLoader, settings: RunSettings) -> Examples:
    """What the examples are like, judged by a sample."""
    if settings.training.is_rl:
        return _groups(data, settings, 1)
    train, most = data.datasets.train, data.datasets.seq_len
    is_mixture = bool(settings.data.mixture)
    some = sample(data, _SAMPLE_SIZE)
    lengths, share = [each.lengths for each in some], train.targets / train.tokens
    if are_pairs := settings.training.rows == "pairs":
        lengths, most = [each.with_shared_prefix().lengths for each in some], 2 * most
    if are_pairs or is_mixture:
        share = sum(sum(each.targets) for each in some) / sum(map(sum, lengths))
    examples = Examples.like(len(data.sampler.order.positions(1)), lengths, share)
    is_all = len(train) <= _SAMPLE_SIZE and not is_mixture
    longest = min(examples.longest * (1 if is_all else 2), most)  # the sample may miss it
    longest = max(longest, train.summary.longest_chat * (not is_all))
    return dataclasses.replace(examples, longest=longest)


def descriptions(data: DataLoader, settings: RunSettings) -> Iterator[Examples]:
    """Ways to batch, best first. An RL group shares its prompt, unless memory splits it up."""
    together, budget = settings.examples_per_row, settings.training.micro_batch_tokens or math.inf
    while together > 1:
        if (examples := _groups(data, settings, together)).longest <= budget:
            yield examples
        together = -(-together // 2)
    yield describe(data, settings)


def sample(data: DataLoader, size: int) -> list[Example]:
    """Sample from all over a small source, and from a large one what step 1 would fetch."""
    indices: list[int] = []
    counts = split_by_weight(size, data.sampler.blend.weights_at(1))
    for each, count in zip(data.datasets.sources, counts, strict=True):
        total = len(each.corpus)
        spread: Sequence[int] = range(each.first, each.first + total, -(-total // max(count, 1)))
        if each.name:  # in a mixture, each source has exactly its share
            spread = [spread[n % len(spread)] for n in range(count)]
        indices += each.at(range(count)) if each.order.block else spread
    return [data.datasets.train[index] for index in indices]


def _groups(data: DataLoader, settings: RunSettings, together: int) -> Examples:
    """RL's examples at their longest, with `together` completions to each copy of the prompt."""
    rl, prompt = settings.rl, data.datasets.train.summary.longest_prompt
    room = data.datasets.seq_len - prompt
    each = room if rl.environment else min(rl.max_tokens, room)
    count = len(data.sampler.order.positions(1)) * -(-rl.group_size // together)
    tokens = prompt + together * each
    return Examples(count, tokens, tokens, prompt + each, together * each / tokens)
