"""Bring the log-probabilities of a step's targets out of the loss that they go into."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.data.loading.batches import Batch, MicroBatch
from paceline.data.loading.example import Example
from paceline.kernels.logits import Scores
from paceline.kernels.loss import TokenLoss, negative_log_likelihood
from paceline.parallel.inputs import Objective
from paceline.parallel.model import ParallelModel
from paceline.runtime.backend import on_device
from paceline.runtime.stopwatch import phase
from paceline.runtime.world import World
from paceline.train.optimizer import Optimizer
from paceline.train.step import StepResult, train_step


class Recorder:
    """Keeps each target's log-probability on the device, at the target's place in the step."""

    def __init__(self, batch: Batch, world: World) -> None:
        self._world, self._seen = world, torch.zeros(batch.targets, device=world.device)

    def watching(self, objective: Objective) -> Objective:
        """The same objective, which also shows this each chunk's log-probabilities."""

        def for_micro_batch(batch: MicroBatch) -> TokenLoss:
            token_loss = objective.token_loss(batch)
            places = on_device(batch.target_places, self._world.device)

            def loss(scores: Scores, chunk: slice) -> Tensor:
                self._seen.index_copy_(0, places[chunk], scores.log_probs.detach())
                return token_loss(scores, chunk)

            return loss

        return dataclasses.replace(objective, token_loss=for_micro_batch)

    @phase("wait")
    def log_probs(self) -> Tensor:
        """Of all ranks. Several may have seen a target, and the others have 0 for it."""
        if self._world.size > 1:
            dist.all_reduce(self._seen, dist.ReduceOp.MIN)
        return self._seen

    @phase("wait")
    def mean_losses(self, targets: Sequence[int], tp: int) -> Tensor:
        """Over consecutive runs of so many targets. Each of `tp` ranks has seen every target."""
        runs = zip(self._seen.split(list(targets)), targets, strict=True)
        means = torch.stack([-x.sum(dtype=torch.float64) / (tp * max(n, 1)) for x, n in runs])
        if self._world.size > 1:
            dist.all_reduce(means)
        return means


def recorded_step(
    model: ParallelModel,
    optimizer: Optimizer,
    batch: Batch,
    objective: Objective,
    lr: float,
    world: World,
) -> StepResult:
    """`train_step`, whose `figures` have the `log_probs` of all the step's targets."""
    recorder = Recorder(batch, world)
    watched = recorder.watching(objective)
    return train_step(
        model, optimizer, batch, watched, lr, lambda: {"log_probs": recorder.log_probs()}
    )


def targets_by_source(examples: Sequence[Example], counts: Mapping[str, int]) -> dict[str, int]:
    """For a mixture's step, whose examples come by source, `counts` of each."""
    targets_before = np.cumsum([0, *(sum(each.targets) for each in examples)])
    ends = targets_before[np.cumsum([*counts.values()])]
    return dict(zip(counts, np.diff(ends, prepend=0).tolist(), strict=True))


def log_probs_of(
    model: ParallelModel, batch: Batch, world: World, temperature: float = 1.0
) -> Tensor:
    """Of each of a step's targets, without gradients."""
    recorder = Recorder(batch, world)
    objective = Objective(lambda _: negative_log_likelihood(), temperature=temperature)
    model.forward(batch.micro_batches, recorder.watching(objective))
    return recorder.log_probs()
