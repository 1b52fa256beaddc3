"""The model as an algorithm sees it: `batch`, `forward`, `log_probs` and the one `update`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.chunks import LocalShard
from paceline.checkpoint.format import moment_name, weight_name
from paceline.data.loading.batches import Batch, Batcher
from paceline.data.loading.example import Example
from paceline.model.causal_lm import ModelArgs
from paceline.model.slices import LocalSlice
from paceline.model.tuning import Tuning
from paceline.parallel.loss import Loss
from paceline.parallel.model import ParallelModel
from paceline.parallel.sharding import local_rows
from paceline.planner.cost.flops import FlopCounter
from paceline.planner.run_plan import RunPlan
from paceline.runtime.backend import backend_of
from paceline.runtime.stopwatch import phase
from paceline.runtime.world import World
from paceline.spec.settings.sections import RunSettings
from paceline.train.optimizer import Optimizer, optimizer_for


@dataclass(frozen=True)
class StepResult:
    batch: Batch
    loss: float | None = None
    grad_norm: float | None = None
    """Before clipping."""
    skipped: str | None = None
    """Why the update was skipped, if it was."""
    is_idle: bool = False
    """Whether it was skipped only for having nothing to learn from, which is no fault."""
    metrics: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """Host copies of the result of `Loss.outputs`."""

    def with_metrics(self, metrics: dict[str, Any]) -> "StepResult":
        return replace(self, metrics=self.metrics | metrics)


class TrainModule:
    """This rank's part of the model, with its optimizer. All ranks make each call together."""

    def __init__(self, model: ParallelModel, batcher: Batcher, optimizer: Optimizer | None) -> None:
        """Without an `optimizer`, it can only be evaluated."""
        self.model, self.batcher, self._optimizer = model, batcher, optimizer
        self.device, self.lr, self.bias_update_rate = model.world.device, 0.0, 0.0
        self._reference: Callable[[], AbstractContextManager[ParallelModel]]
        self.running: Batch | None = None
        """The batch that is being computed, or that was when an error came."""
        self.reload: Callable[[], object] | None = None
        """Reloads the checkpoint that the run resumed from, if there is one."""

    @classmethod
    def build(
        cls,
        args: ModelArgs,
        settings: RunSettings,
        plan: RunPlan,
        world: World,
        trains: bool = True,
    ) -> "TrainModule":
        """Build it from resolved settings. Its weights must be loaded afterward."""
        tuning, seq_len = Tuning.of(settings, plan), settings.data.seq_len or 0
        model = ParallelModel(args, world, settings.parallel, plan.stages, tuning)
        has_static_rope = args.spec.is_native and args.spec.steady_positions >= seq_len
        batcher = Batcher(
            FlopCounter(plan.costs.workload.spec, settings.lora),
            plan.prediction.micro_batch_tokens,
            plan.layout,
            world.rank,
            pads=model.stages[0].pads_documents,
            shares_prefixes=has_static_rope and settings.training.rows != "replies",
        )
        module = cls(model, batcher, optimizer_for(model, settings, world) if trains else None)
        module.bias_update_rate = settings.training.bias_update_rate or 0.0
        return module

    @property
    def optimizer(self) -> Optimizer:
        assert self._optimizer is not None
        return self._optimizer

    @phase("data")
    def batch(self, examples: Sequence[Example], step: int = 0) -> Batch:
        """This rank's micro-batches of the examples of a whole step."""
        return self.batcher(examples, turn=step)

    def forward(self, batch: Batch, loss: Loss) -> float:
        """The loss, without gradients."""
        return self.model.forward(batch, loss).loss.item()

    def log_probs(self, batch: Batch, temperature: float = 1.0, reference: bool = False) -> Tensor:
        """Log-probabilities (targets,), without gradients, from this model or the `reference`."""
        loss, self.running = Loss(), batch
        loss.temperature, loss.needs_log_probs = temperature, True
        with self._reference() if reference else nullcontext(self.model) as model:
            log_probs, self.running = model.forward(batch, loss).log_probs, None
        assert log_probs is not None
        return log_probs.all()

    def add_reference(self) -> None:
        """Keep the starting model: a frozen copy, or under LoRA the adapters' first values."""
        model = self.model
        if not model.args.lora.rank:
            self._reference = partial(_entered, model.frozen_copy())
            return
        write = model.stages[0].initial_weights(model.args)
        first = {each: torch.empty_like(local_rows(each)[0]) for each in model.trained}
        for shard, into in model.like_weights(first):
            write(shard, into)
        self._reference = partial(self._with_trained_weights, [*first.values()])

    @contextmanager
    def _with_trained_weights(self, others: list[Tensor]) -> Iterator[ParallelModel]:
        if self._optimizer:
            self._optimizer.before_step()
        weights = [local_rows(each)[0] for each in self.model.trained]
        kept = [each.clone() for each in weights]
        torch._foreach_copy_(weights, others)
        try:
            yield self.model
        finally:
            torch._foreach_copy_(weights, kept)

    @contextmanager
    def initial_weights(self) -> Iterator[None]:
        """Within this, a resumed model has the weights that the run started from."""
        if self.reload:
            self.model.load_initial_weights()
        yield
        if self.reload:
            self.reload()

    def update(self, batch: Batch, loss: Loss) -> StepResult:
        """Forward, backward and an optimizer step. The host waits for the device once, at the end.

        Every condition here is on a global total, so all ranks take the same branch.
        """
        if not batch.targets:
            return StepResult(batch, skipped="it has no target tokens")
        self.running = batch
        totals = self.model.forward_backward(batch, loss)
        outputs = loss.outputs(totals.log_probs) if totals.log_probs else {}
        with phase("optimizer"):
            norm = self.model.gradient_norm()
            self.optimizer.step(self.lr, norm.where(totals.loss.isfinite(), torch.nan))
            if self.bias_update_rate:
                rate = self.bias_update_rate * (totals.loss + norm).isfinite()
                self.model.update_balancing_biases(totals.balance[:, 1:], rate)
        wanted = totals.loss, norm, totals.balance, totals.float8_tally, *outputs.values()
        value, norm, balance, tally, *rest = backend_of(self.device).download(*wanted)
        skipped = self.running = None
        if not (value.isfinite() and norm.isfinite()):
            skipped = "its loss or gradient is not finite"
            self.optimizer.steps -= 1
        metrics = _routing_metrics(balance, batch.tokens) | _float8_metrics(tally)
        outputs = dict(zip(outputs, rest, strict=True))
        return StepResult(batch, value.item(), norm.item(), skipped, False, metrics, outputs)

    def state_dict(self) -> list[LocalShard]:
        """Views of this rank's weights and optimizer state, under their names in a checkpoint."""
        parts = [_part(weight_name(each[0].name), each) for each in self.model.saved_weights()]
        for key, rows in (self._optimizer.state_dict() if self._optimizer else {}).items():
            parts += [_part(moment_name(x[0].name, key), x) for x in self.model.like_weights(rows)]
        return parts


def _part(name: str, local: LocalSlice) -> LocalShard:
    shard, values = local
    return LocalShard(name, shard.param.shape, tuple(span.start for span in shard.region), values)


def _float8_metrics(tally: Tensor) -> dict[str, Any]:
    if not len(tally):
        return {}
    rounded, lost, too_large = tally.tolist()
    return {"fp8_underflow": lost / rounded, "fp8_overflow": too_large / rounded}


def _routing_metrics(balance: Tensor, tokens: int) -> dict[str, Any]:
    if not len(balance):
        return {}
    load = balance[:, 1:].double()
    return {
        "balance_loss": balance[:, 0].sum().item() / (tokens * len(load)),
        "expert_load": load.sum(0).long().tolist(),
        "max_expert_load": (load.max() / load.mean()).item(),
        "idle_experts": int((load == 0).sum()),
    }


@contextmanager
def _entered(model: ParallelModel) -> Iterator[ParallelModel]:
    yield model
