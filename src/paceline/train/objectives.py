"""What training minimises: a function of the log-probabilities of the target tokens."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from paceline.data.batches import Batch, MicroBatch
from paceline.data.example import Example
from paceline.kernels.logits import Scores
from paceline.kernels.loss import TokenLoss, negative_log_likelihood
from paceline.parallel.inputs import Objective
from paceline.parallel.model import ParallelModel
from paceline.runtime.stopwatch import phase
from paceline.runtime.world import World


def next_token(batch: Batch, balance_weight: float = 0.0) -> Objective:
    """Cross-entropy, divided once by the number of targets on all ranks together."""
    token_loss = negative_log_likelihood(1 / max(batch.targets, 1))
    return Objective(lambda _: token_loss, balance_weight / batch.tokens)


def dpo_loss(policy: Tensor, reference: Tensor, beta: float) -> Tensor:
    """For each pair, from the log-probabilities (pairs, 2) of its chosen and rejected side."""
    gains = policy - reference
    return -logsigmoid(beta * (gains[:, 0] - gains[:, 1]))


def preference(
    pairs: Sequence[Example], reference: NDArray[np.float64], beta: float, device: torch.device
) -> Objective:
    """The mean of `dpo_loss` over a step's pairs."""
    sides = documents_of_targets(pairs)

    def for_micro_batch(batch: MicroBatch) -> TokenLoss:
        theirs = sides[batch.target_places]
        here, places = np.unique(theirs // 2, return_inverse=True)
        owners, before = (on_device(x, device) for x in (2 * places + theirs % 2, reference[here]))

        def loss(scores: Scores, _: slice) -> Tensor:
            # The sums are in the thousands, and what matters is their difference.
            sums = before.new_zeros(before.numel()).index_add(0, owners, scores.log_probs.double())
            return dpo_loss(sums.view_as(before), before, beta).float() / len(pairs)

        return loss

    return Objective(for_micro_batch, is_local=False)


def documents_of_targets(examples: Sequence[Example]) -> NDArray[np.int64]:
    """For each of a step's targets, the number of its document."""
    counts = [count for example in examples for count in example.targets]
    return np.repeat(np.arange(len(counts)), counts)


class _Watcher(ABC):
    """Is shown the log-probabilities of a step's targets, as an objective is."""

    _world: World

    def watching(self, objective: Objective) -> Objective:
        def for_micro_batch(batch: MicroBatch) -> TokenLoss:
            token_loss = objective.token_loss(batch)
            places = on_device(batch.target_places, self._world.device)

            def loss(scores: Scores, chunk: slice) -> Tensor:
                self._see(places[chunk], scores.log_probs.detach())
                return token_loss(scores, chunk)

            return loss

        return dataclasses.replace(objective, token_loss=for_micro_batch)

    @abstractmethod
    def _see(self, places: Tensor, log_probs: Tensor) -> None: ...


class SourceTally(_Watcher):
    """Sums them for each source, whose `counts` of the examples follow one another."""

    def __init__(
        self, examples: Sequence[Example], counts: Mapping[str, int], world: World
    ) -> None:
        ends = np.cumsum([0, *(sum(each.targets) for each in examples)])[
            np.cumsum([*counts.values()])
        ]
        self._targets = dict(zip(counts, np.diff(ends, prepend=0).tolist(), strict=True))
        self._world, self._ends = world, on_device(ends, world.device)
        self._sums = torch.zeros(len(counts), dtype=torch.float64, device=world.device)

    @phase("wait")
    def losses(self, tp: int) -> dict[str, float | None]:
        """Each of `tp` ranks has seen every target."""
        if self._world.size > 1:
            dist.all_reduce(self._sums)
        sums = zip(self._targets.items(), self._sums.tolist(), strict=True)
        return {name: -total / tp / count if count else None for (name, count), total in sums}

    def _see(self, places: Tensor, log_probs: Tensor) -> None:
        self._sums.index_add_(
            0, torch.bucketize(places, self._ends, right=True), log_probs.double()
        )


class Recorder(_Watcher):
    """Notes each."""

    def __init__(self, batch: Batch, world: World) -> None:
        self._world, self._seen = world, torch.zeros(batch.targets, device=world.device)

    def _see(self, places: Tensor, log_probs: Tensor) -> None:
        self._seen.index_copy_(0, places, log_probs)

    @phase("wait")
    def log_probs(self) -> Tensor:
        """Of all ranks. Several may have seen a target, and the others have 0 for it."""
        if self._world.size > 1:
            dist.all_reduce(self._seen, dist.ReduceOp.MIN)
        return self._seen


def log_probs_of(
    model: ParallelModel, batch: Batch, world: World, temperature: float = 1.0
) -> Tensor:
    """Of each of a step's targets, without gradients."""
    recorder = Recorder(batch, world)
    objective = Objective(lambda _: negative_log_likelihood(), temperature=temperature)
    model.forward(batch.micro_batches, recorder.watching(objective))
    return recorder.log_probs()


def on_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
