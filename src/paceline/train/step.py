"""The one training step."""

import math
from dataclasses import dataclass

import torch

from paceline.data.batches import Batch
from paceline.parallel.model import Objective, ParallelModel
from paceline.train.optimizer import Optimizer


@dataclass(frozen=True)
class StepResult:
    loss: float | None
    grad_norm: float | None
    """Before clipping."""
    skipped: str | None = None
    """Why no weight changed, if none did."""


def train_step(
    model: ParallelModel, optimizer: Optimizer, batch: Batch, objective: Objective, lr: float
) -> StepResult:
    """Each test here is of a total over all ranks, so they all take the same branch."""
    if not batch.targets:
        return StepResult(None, None, skipped="it has no target tokens")
    loss = model.forward_backward(batch.micro_batches, objective)
    norm = model.gradient_norm()
    values = torch.stack([loss, norm]).tolist()
    is_finite = all(map(math.isfinite, values))
    if is_finite:
        optimizer.step(lr, norm)
    model.zero_grad()
    return StepResult(*values, skipped=None if is_finite else "its loss or gradient is not finite")
