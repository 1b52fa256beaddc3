"""The one training step."""

from dataclasses import dataclass, replace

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
    result = StepResult(*torch.stack([loss, norm]).tolist())
    is_finite = bool((loss + norm).isfinite())
    if is_finite:
        optimizer.step(lr, norm)
    model.zero_grad()
    return result if is_finite else replace(result, skipped="its loss or gradient is not finite")
