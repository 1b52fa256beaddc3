"""The one training step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline.data.loading.batches import Batch
from paceline.parallel.inputs import Objective
from paceline.parallel.model import ParallelModel
from paceline.runtime.backend import backend_of
from paceline.runtime.stopwatch import phase
from paceline.train.optimizer import Optimizer


@dataclass(frozen=True)
class StepResult:
    loss: float | None
    grad_norm: float | None
    """Before clipping."""
    skipped: str | None = None
    """Why no weight changed, if none did."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """Those of a model with experts, and of float8."""
    is_idle: bool = False
    """Whether it was skipped only for having nothing to teach, which is no sign of a fault."""
    figures: dict[str, Tensor] = field(default_factory=dict)
    """Host copies of what the caller has asked to be read with the loss."""


def train_step(
    model: ParallelModel,
    optimizer: Optimizer,
    batch: Batch,
    objective: Objective,
    lr: float,
    figures: Callable[[], Mapping[str, Tensor]] = dict,
) -> StepResult:
    """The host waits for the device once, at the end, and reads the caller's `figures` then too.

    Each test here is of a total over all ranks, so they all take the same branch.
    """
    if not batch.targets:
        return StepResult(None, None, skipped="it has no target tokens")
    totals = model.forward_backward(batch.micro_batches, objective)
    asked = figures()
    with phase("optimizer"):
        norm = model.gradient_norm()
        optimizer.step(lr, norm.where(totals.loss.isfinite(), torch.nan))
    own = (totals.loss, norm, totals.balance, totals.float8_tally)
    loss, norm, balance, tally, *rest = backend_of(norm.device).download(*own, *asked.values())
    skipped = None
    if not (loss.isfinite() and norm.isfinite()):
        skipped = "its loss or gradient is not finite"
        optimizer.steps -= 1
    metrics = _routing(balance, batch.tokens) | _rounding(tally)
    read = dict(zip(asked, rest, strict=True))
    return StepResult(loss.item(), norm.item(), skipped, metrics, figures=read)


def _rounding(tally: Tensor) -> dict[str, Any]:
    if not len(tally):
        return {}
    rounded, lost, too_large = tally.tolist()
    return {"fp8_underflow": lost / rounded, "fp8_overflow": too_large / rounded}


def _routing(balance: Tensor, tokens: int) -> dict[str, Any]:
    if not len(balance):
        return {}
    load = balance[:, 1:].double()
    return {
        "balance_loss": balance[:, 0].sum().item() / (tokens * len(load)),
        "expert_load": load.sum(0).long().tolist(),
        "max_expert_load": (load.max() / load.mean()).item(),
        "idle_experts": int((load == 0).sum()),
    }
