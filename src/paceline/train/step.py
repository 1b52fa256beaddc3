"""The one training step."""

from dataclasses import dataclass, field
from typing import Any

from paceline.data.batches import Batch
from paceline.parallel.inputs import Objective
from paceline.parallel.model import ParallelModel, Totals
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


def train_step(
    model: ParallelModel, optimizer: Optimizer, batch: Batch, objective: Objective, lr: float
) -> StepResult:
    """Each test here is of a total over all ranks, so they all take the same branch."""
    if not batch.targets:
        return StepResult(None, None, skipped="it has no target tokens")
    totals = model.forward_backward(batch.micro_batches, objective)
    with phase("optimizer"):
        norm = model.gradient_norm()
        is_finite = bool((totals.loss + norm).isfinite())
        if is_finite:
            optimizer.step(lr, norm)
        model.zero_grad()
    skipped = None if is_finite else "its loss or gradient is not finite"
    metrics = _routing(totals, batch.tokens) | _rounding(totals)
    return StepResult(totals.loss.item(), norm.item(), skipped, metrics)


def _rounding(totals: Totals) -> dict[str, Any]:
    if totals.float8_tally is None:
        return {}
    rounded, lost, too_large = totals.float8_tally.tolist()
    return {"fp8_underflow": lost / rounded, "fp8_overflow": too_large / rounded}


def _routing(totals: Totals, tokens: int) -> dict[str, Any]:
    load = totals.expert_load.double().cpu()
    if not load.numel():
        return {}
    return {
        "balance_loss": totals.balance_loss.item() / (tokens * len(load)),
        "expert_load": load.sum(0).long().tolist(),
        "max_expert_load": (load.max() / load.mean()).item(),
        "idle_experts": int((load == 0).sum()),
    }
