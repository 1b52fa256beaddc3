"""One worker's run: build the model, take every step, write the result."""

import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.export import export
from paceline.data.batches import Batcher
from paceline.measure.rates import matmul_rate
from paceline.model.initialise import initialise
from paceline.model.pieces import Piece
from paceline.parallel.model import ParallelModel
from paceline.planner.clusters import datasheet_flops
from paceline.planner.flops import FlopCounter
from paceline.runtime import devices
from paceline.runtime.world import World
from paceline.spec.cluster import Cluster
from paceline.spec.errors import RunError
from paceline.spec.run_file import load_settings
from paceline.spec.run_folder import RunFolder
from paceline.train.job import Job, prepare_job
from paceline.train.objectives import next_token
from paceline.train.optimizer import Optimizer
from paceline.train.reporting import open_reporter
from paceline.train.schedule import learning_rate
from paceline.train.step import train_step

_MOST_FAILED_STEPS_IN_A_ROW = 20


def work(folder: RunFolder, world: World) -> None:
    """One of the workers that `--devices` starts."""
    cluster = Cluster.model_validate(folder.plan()["cluster"])
    run(prepare_job(load_settings(folder.settings_file), cluster), world)


def run(job: Job, world: World) -> None:
    job.folder.record_event(
        "worker_started", rank=world.rank, pid=os.getpid(), host=socket.gethostname()
    )
    try:
        trainer = Trainer(job, world)
        with open_reporter(job, world) as reporter:
            if job.data.held_out_size:
                reporter.held_out(0, trainer.held_out_loss())
            for metrics in trainer.steps():
                reporter.step(metrics)
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The device ran out of memory. Lower training.micro_batch_tokens or --seq-len, "
            f"train adapters with --lora-rank, or shard over more --devices. {error}"
        ) from None
    trainer.export()
    if world.rank == 0:
        job.folder.record_event("finished", step=job.data.order.steps)


class Trainer:
    def __init__(self, job: Job, world: World) -> None:
        self._job, self._world = job, world
        settings, shape = job.settings, job.source.architecture
        precision, budget = settings.training.precision, settings.training.micro_batch_tokens
        assert precision != "auto" and precision != "fp8" and budget is not None
        if world.device.type == "cpu":
            peak: float | None = matmul_rate(world.device, devices.DTYPES[precision])
        else:
            peak = datasheet_flops(devices.device_name(world.device), precision)
        peaks = world.gather(peak)
        self._peak_flops = None if None in peaks else sum(filter(None, peaks))

        self.model = ParallelModel(
            shape, devices.DTYPES[precision], settings.lora, world, settings.parallel, job.stages
        )
        self.model.fill(self._first_values)
        self.optimizer = Optimizer(self.model.trained, settings.optimizer)
        self._batcher = Batcher(FlopCounter(shape, settings.lora), budget, job.layout, world.rank)

    def steps(self) -> Iterator[dict[str, Any]]:
        """Take every step, and give its metrics."""
        last, every = self._job.data.order.steps, self._job.settings.training.eval_every
        failed = 0
        for step in range(1, last + 1):
            metrics = self._step(step)
            if self._job.data.held_out_size and (step == last or (every and step % every == 0)):
                metrics["eval_loss"] = self.held_out_loss()
            yield metrics
            failed = failed + 1 if "skipped" in metrics else 0
            # One bad batch at the very end costs no model, but two are a sign of bad weights.
            if failed >= (min(2, last) if step == last else _MOST_FAILED_STEPS_IN_A_ROW):
                raise RunError(
                    f"Training stopped at step {step}: {failed} in a row were skipped, the last "
                    f"because {metrics['skipped']}. If it diverged, try a lower --lr."
                )

    def held_out_loss(self) -> float:
        total, targets = 0.0, 0
        for examples in self._job.data.held_out(self._job.data.order.batch_size):
            batch = self._batcher(examples)
            mean = self.model.forward(batch.micro_batches, next_token(batch)).loss
            total += mean.item() * batch.targets
            targets += batch.targets
        return total / targets if targets else float("nan")

    def export(self) -> None:
        job, settings = self._job, self._job.settings
        assert settings.output.dtype != "auto"
        del self.optimizer  # its memory serves for assembling the tensors
        export(
            self.model.weights(),
            self._world,
            job.folder.model_dir,
            job.source,
            settings.lora,
            devices.DTYPES[settings.output.dtype],
            job.data.new_template,
            job.data.train.summary.stop_ids,
        )

    def _step(self, step: int) -> dict[str, Any]:
        start, data, world = time.perf_counter(), self._job.data, self._world
        batch = self._batcher(data.step(step))
        lr = learning_rate(self._job.settings.optimizer, step, data.order.steps)
        objective = next_token(batch, self._job.settings.training.balance_weight or 0.0)
        result = train_step(self.model, self.optimizer, batch, objective, lr)
        devices.synchronize(world.device)
        memory = max(world.gather(devices.peak_memory_bytes(world.device)))
        seconds = time.perf_counter() - start
        peak = self._peak_flops if batch.targets else None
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
            "peak_memory_gib": memory / 2**30,
            **result.routing,
            **({"skipped": result.skipped} if result.skipped else {}),
        }

    def _first_values(self, piece: Piece, into: Tensor) -> None:
        job = self._job
        if job.weights is None or piece.is_adapter:
            initialise(piece, into, job.settings.training.seed, job.source.architecture.init_std)
        else:
            job.weights.read(piece, into)
