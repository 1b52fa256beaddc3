"""Bring the log-probabilities of a step's targets out of the loss that they go into."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.data.batches import Batch, MicroBatch
from paceline.data.example import Example
from paceline.kernels.logits import Scores
from paceline.kernels.loss import TokenLoss, negative_log_likelihood
from paceline.parallel.inputs import Objective
from paceline.parallel.model import ParallelModel
from paceline.runtime.devices import on_device
from paceline.runtime.stopwatch import phase
from paceline.runtime.world import World


class _Watcher(ABC):
    """Is shown the log-probabilities of a step's targets, as an objective is."""

    _world: World

    def watching(self, objective: Objective) -> Objective:
        """The same objective, which also shows this each chunk's log-probabilities."""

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
    """The loss on each source of a mixture. The examples come by source, `counts` of each."""

    def __init__(
        self, examples: Sequence[Example], counts: Mapping[str, int], world: World
    ) -> None:
        targets_before = np.cumsum([0, *(sum(each.targets) for each in examples)])
        ends = targets_before[np.cumsum([*counts.values()])]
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
        sources = torch.bucketize(places, self._ends, right=True)
        self._sums.index_add_(0, sources, log_probs.double())


class Recorder(_Watcher):
    """Keeps each target's log-probability, at the target's place in the step."""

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
