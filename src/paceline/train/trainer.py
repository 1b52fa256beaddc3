"""One worker's model, optimiser and place in the run."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from paceline.checkpoint.export import Origin, export
from paceline.checkpoint.run_state import Progress
from paceline.data.loading.batches import Batch
from paceline.data.loading.example import Example
from paceline.health.options import Step
from paceline.health.phases import Phases
from paceline.measure.rates import matmul_rate
from paceline.parallel.model import ParallelModel
from paceline.planner.catalogue.clusters import datasheet_flops
from paceline.planner.cost.memory import GIB
from paceline.runtime import garbage
from paceline.runtime.backend import DTYPES, backend_of
from paceline.runtime.stopwatch import STOPWATCH, phase
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.train import out_of_memory
from paceline.train.building import build, fill_with_first
from paceline.train.held_out import losses_on, ticking
from paceline.train.job import Job
from paceline.train.log_probs import Recorder, targets_by_source
from paceline.train.objectives import next_token
from paceline.train.optimizer import optimizer_for
from paceline.train.saving import Saver
from paceline.train.schedule import learning_rate
from paceline.train.step import StepResult, train_step


class Trainer:
    """It teaches the next token. Other objectives replace `_examples`, `_update` and `evaluate`."""

    def __init__(self, job: Job, world: World, tick: Callable[[], None]) -> None:
        """Starts from the newest sound checkpoint, if any. Long work calls `tick` as it goes on."""
        self._job, self._world, self._tick = job, world, tick
        settings, shape = job.settings, job.source.architecture
        self._peak_flops = _peak_flops(world, settings.training.precision)

        self.model, self._batcher, self.path = build(job, world)
        self.optimizer = optimizer_for(self.model, settings, world)
        self.saver = Saver(job, world, self.model, self.optimizer)
        self.progress = self.saver.restore() or Progress()
        # A model from transformers has its weights, unless a damaged checkpoint was half read.
        if isinstance(shape, Architecture) or (self.saver.has_read and not self.progress.step):
            fill_with_first(self.model, job, only_frozen=bool(self.progress.step))
        job.data.continue_from(self.progress)
        self._stage_share = job.stage_share(world.rank)
        self.timed: Step | None = None
        """The last step's times, on all ranks."""
        self.longest_micro_batch = 0

    def step(self, is_traced: bool = False) -> dict[str, Any]:
        """Take the next step, and give its metrics."""
        before, job, world = self.progress, self._job, self._world
        step, start = before.step + 1, time.perf_counter() - self.saver.waited_s
        was_saving, warm_ups = self.saver.is_saving, self.model.warm_ups
        STOPWATCH.start(world.device)
        with phase("data"):
            batch = self._batcher(examples := self._examples(step), turn=step)
        lr = learning_rate(job.settings.optimizer, step, job.data.order.steps)
        result = self._train_on(batch, lr)
        garbage.collect(step)
        STOPWATCH.stop()
        backend_of(world.device).synchronize()
        own = [*STOPWATCH.read().values(), batch.own_flops * self._stage_share]
        was_busy = was_saving or self.model.warm_ups > warm_ups  # which is no sign of a fault
        own += [backend_of(world.device).peak_memory_bytes(), was_busy]
        *phases, memories, are_busy = world.gather_numbers(own).T
        seconds, memory = time.perf_counter() - self.saver.waited_s - start, float(memories.max())
        is_disturbed = bool(self.timed is None or is_traced or are_busy.any() or result.skipped)
        self.timed = Step(
            seconds, Phases(*phases), len(examples), len(batch.micro_batches), is_disturbed
        )
        self.longest_micro_batch = max(len(each.tokens) for each in batch.micro_batches)
        failed = before.skipped_in_a_row + (not result.is_idle) if result.skipped else 0
        self.progress = Progress(
            **dict(job.data.place_after(step)),
            optimizer_steps=self.optimizer.steps,
            skipped_in_a_row=failed,
            best=before.best,
        )
        return self._step_metrics(batch, result, lr, seconds, memory)

    def _step_metrics(
        self, batch: Batch, result: StepResult, lr: float, seconds: float, memory_bytes: float
    ) -> dict[str, Any]:
        step, peak = self.progress.step, self._peak_flops if batch.targets else None
        return {
            "step": step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "tokens": batch.tokens,
            "targets": batch.targets,
            "step_time_s": seconds,
            "tokens_per_s": batch.tokens / seconds,
            "mfu": batch.flops / seconds / peak if peak else None,
            "peak_memory_gib": memory_bytes / GIB,
            **result.metrics,
            **{f"epochs_{name}": each for name, each in self._job.data.epochs(step).items()},
            **({"skipped": result.skipped} if result.skipped else {}),
        }

    def rebalance(self, speeds: Sequence[float] | None) -> None:
        self._batcher = dataclasses.replace(self._batcher, speeds=speeds)

    def evaluate(self) -> dict[str, float]:
        """The figures on the held-out data, by name."""
        batches = self._job.data.held_out(self._job.data.order.batch_size)
        found = losses_on(self.model, self._batcher, ticking(batches, self._tick))
        return {"loss": found.loss} | {f"loss_{name}": x for name, x in found.by_source.items()}

    def note_best(self, figures: Mapping[str, float]) -> bool:
        """Whether these held-out figures are the best so far."""
        loss, best = figures.get("loss", -figures.get("reward", math.nan)), self.progress.best
        if is_best := loss < (best[1] if best else math.inf):
            self.progress = self.progress.model_copy(update={"best": (self.progress.step, loss)})
        return is_best

    def close(self) -> None:
        """End whatever runs beside the training."""

    def export(self) -> None:
        job, settings = self._job, self._job.settings
        assert settings.output.dtype != "auto"
        self.saver.close()
        self.optimizer.release()  # their memory serves for assembling the tensors
        dtype, folder = DTYPES[settings.output.dtype], job.folder.model_dir
        weights, lora = self.model.weights(), settings.lora
        origin = Origin(job.weights, job.digests.get("weights"), {*self.model.trained.values()})
        export(weights, self._world, folder, job.description, lora, dtype, origin)

    def _examples(self, step: int) -> Sequence[Example]:
        self._in_hand = self._job.data.step(step)
        return self._in_hand

    def _update(self, batch: Batch, lr: float) -> StepResult:
        objective = next_token(batch, self._job.settings.training.balance_weight or 0.0)
        if not (counts := self._job.data.counts(self.progress.step + 1)):
            return train_step(self.model, self.optimizer, batch, objective, lr)
        recorder, targets = Recorder(batch, self._world), targets_by_source(self._in_hand, counts)

        def figures() -> dict[str, Tensor]:
            means = recorder.mean_losses([*targets.values()], self._job.layout.tp)
            return dict(zip(targets, means, strict=True))

        objective = recorder.watching(objective)
        result = train_step(self.model, self.optimizer, batch, objective, lr, figures)
        losses = {f"loss_{x}": result.figures[x].item() if n else None for x, n in targets.items()}
        return dataclasses.replace(result, metrics=result.metrics | losses)

    def _train_on(self, batch: Batch, lr: float) -> StepResult:
        """`_update`, with an account of the memory if that runs out."""
        job, world = self._job, self._world
        try:
            return self._update(batch, lr)
        except Exception as error:
            if not out_of_memory.is_out_of_memory(error):
                raise
            step = self.progress.step + 1
            failure = out_of_memory.explain(job, world, self.model, self.optimizer, step, batch)
        # A save is sound only if no weight has changed, and no peer waits in a collective.
        if world.size == 1 and self.optimizer.steps == self.progress.optimizer_steps:
            self.saver.save_now(self.progress)
        raise failure

    def _starting_model(self) -> ParallelModel:
        """A frozen copy of the model that the run started from, in the same layout."""
        model, _, _ = build(self._job, self._world, is_frozen=True)
        fill_with_first(model, self._job)
        return model


def _peak_flops(world: World, precision: str) -> float | None:
    """What MFU is a share of, over all ranks. None if a GPU has no known datasheet."""
    peak: float | None
    if backend_of(world.device).kind == "cpu":
        peak = matmul_rate(world.device, DTYPES[precision])
    else:
        usual = precision.replace("fp8", "bf16")  # as others report MFU
        peak = datasheet_flops(backend_of(world.device).name, usual)
    peaks = world.gather(peak)
    return None if None in peaks else sum(filter(None, peaks))
