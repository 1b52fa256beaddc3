"""What the algorithms for pairs of a chosen and a rejected reply have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.data.loading.batches import Batch
from paceline.data.loading.example import Example
from paceline.parallel.loss import LogProbs, Loss
from paceline.runtime.backend import on_device
from paceline.spec.settings.sections import RunSettings
from paceline.train.algorithm import Algorithm
from paceline.train.module import StepResult

Floats = NDArray[np.float64]


class Pairs(NamedTuple):
    """Each is (pairs, 2) in float64, with the chosen reply first."""

    log_probs: Tensor
    """The policy's, summed over a reply's tokens."""
    lengths: Tensor
    """The number of those tokens."""
    reference: Tensor
    """The same sums under the starting model, or zeros for an algorithm that has no reference."""


class PreferenceAlgorithm(Algorithm):
    """A subclass defines the implicit reward of a reply, and the loss of a pair's rewards."""

    @staticmethod
    @abstractmethod
    def rewards(pairs: Pairs, settings: RunSettings) -> Tensor:
        """(pairs, 2)"""

    @staticmethod
    @abstractmethod
    def pair_loss(margins: Tensor, settings: RunSettings) -> Tensor:
        """(pairs,), from the chosen reply's reward less the rejected one's."""

    def reference(self, numbers: Sequence[int]) -> Floats:
        return np.zeros((len(numbers), 2))

    def step(self, step: int) -> StepResult:
        numbers, examples = self.data.sampler.indices(step), self.data.step(step)
        reference = self.reference(numbers)
        loss = PairLoss(type(self), self.settings, examples, reference, self.model.device)
        result = self.model.update(self.model.batch(examples, step), loss)
        metrics = self._metrics(numbers, examples, _sums(examples, result.outputs["log_probs"]))
        del metrics["loss"]
        return result.with_metrics(metrics)

    def evaluate(self, step: int) -> dict[str, float]:
        numbers = self.held_out
        sums = np.concatenate([each for _, each in self.score(numbers)])
        return self._metrics(numbers, map(self._pair, numbers), sums)

    @classmethod
    def dummy_loss(
        cls, settings: RunSettings, examples: Sequence[Example], batch: Batch, device: torch.device
    ) -> Loss:
        return PairLoss(cls, settings, examples, np.zeros((len(examples), 2)), device)

    @property
    def held_out(self) -> list[int]:
        """The numbers of the held-out pairs. Those of `--eval-data` follow the training pairs."""
        datasets = self.data.datasets
        return [n + len(datasets.train) * bool(datasets.eval) for n in datasets.held_out_part[1]]

    def score(self, numbers: list[int]) -> Iterator[tuple[list[int], Floats]]:
        """A batch of these pairs at a time, with the model's log-probabilities (pairs, 2)."""
        size = self.data.sampler.batch_size
        for some in (numbers[start : start + size] for start in range(0, len(numbers), size)):
            examples = [*map(self._pair, some)]
            yield some, _sums(examples, self.model.log_probs(self.model.batch(examples)))
            self.watchdog.tick()

    def _metrics(
        self, numbers: Sequence[int], examples: Iterable[Example], sums: Floats
    ) -> dict[str, float]:
        arrays = sums, _lengths(examples), self.reference(numbers)
        chosen, rejected = self.rewards(Pairs(*map(torch.from_numpy, arrays)), self.settings).T
        columns = {
            "loss": self.pair_loss(chosen - rejected, self.settings),
            "accuracy": (chosen > rejected).double(),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        return {name: each.mean().item() for name, each in columns.items()}

    def _pair(self, number: int) -> Example:
        train, held_out = self.data.datasets.train, self.data.datasets.eval
        return held_out[number - len(train)] if held_out and number >= len(train) else train[number]


class PairLoss(Loss):
    """The mean of an algorithm's `pair_loss` over a step. A micro-batch has whole pairs."""

    is_per_token, needs_log_probs = False, True

    def __init__(
        self,
        algorithm: type[PreferenceAlgorithm],
        settings: RunSettings,
        examples: Sequence[Example],
        reference: Floats,
        device: torch.device,
    ) -> None:
        self._algorithm, self._settings, lengths = algorithm, settings, _lengths(examples)
        self._replies = on_device(_reply_of_each_target(lengths), device)
        self._lengths, self._reference = on_device(np.stack([lengths, reference]), device)

    def __call__(self, log_probs: Tensor, index: Tensor) -> Tensor:
        replies = self._replies.index_select(0, index)
        zeros = self._lengths.new_zeros(self._lengths.numel())
        # The sums are in the thousands, and what matters is their difference.
        sums = zeros.index_add(0, replies, log_probs.double()).view(-1, 2)
        pairs = Pairs(sums, self._lengths, self._reference)
        rewards = self._algorithm.rewards(pairs, self._settings)
        losses = self._algorithm.pair_loss(torch.sub(*rewards.unbind(1)), self._settings)
        weights = zeros.index_fill(0, replies, 1 / len(sums))[::2]  # 0 for the pairs not here
        return torch.mul(losses, weights).float()

    def outputs(self, log_probs: LogProbs) -> dict[str, Tensor]:
        return {"log_probs": log_probs.all()}


def _lengths(examples: Iterable[Example]) -> Floats:
    return np.array([each.targets for each in examples], np.float64)


def _reply_of_each_target(lengths: Floats) -> NDArray[np.int64]:
    return np.repeat(np.arange(lengths.size), lengths.ravel().astype(int))


def _sums(examples: Sequence[Example], log_probs: Tensor) -> Floats:
    """(pairs, 2): the log-probability of each reply, from those of all their targets."""
    sums = np.bincount(_reply_of_each_target(_lengths(examples)), log_probs.double().cpu().numpy())
    return sums.astype(np.float64).reshape(-1, 2)
