"""The loop of reinforcement learning: sample, score, find the advantages, update, sync."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from torch import Tensor

from paceline.data.loading.batches import Batch
from paceline.data.loading.example import Example
from paceline.rl import figures, losses
from paceline.rl.controller import Controller
from paceline.rl.lesson import Lesson, rewards_of
from paceline.rl.supply import Supply
from paceline.runtime.world import World
from paceline.train.job import Job
from paceline.train.log_probs import log_probs_of
from paceline.train.step import StepResult
from paceline.train.trainer import Trainer


class PolicyTrainer(Trainer):
    def __init__(self, job: Job, world: World, tick: Callable[[], None]) -> None:
        self._rl, self._recipe = job.settings.rl, losses.Recipe.of(job.settings)
        with ExitStack() as cleanup:
            # First, so that a mistake in the rewards shows before the model is loaded.
            start = partial(Controller, job.settings, job.source, job.data, job.folder)
            controller = world.agree(
                lambda: None if world.rank else cleanup.enter_context(closing(start()))
            )
            super().__init__(job, world, tick)
            if controller:
                controller.deferred = self.progress.deferred
            needs_copy = self._rl.kl_weight and not job.settings.lora.rank
            self._frozen = self._starting_model() if needs_copy else None
            self._supply = Supply(job, world, self.model, controller, tick)
            cleanup.callback(self._supply.close)
            self._supply.sync()
            self._cleanup = cleanup.pop_all()

    def step(self, is_traced: bool = False) -> dict[str, Any]:
        step, began = self.progress.step + 1, time.perf_counter()

        experience, lag = self._supply.take(step)  # sampled and scored
        groups, waited = experience.played.groups, time.perf_counter()

        rewards = rewards_of(groups, self._rl)
        advantages = losses.advantages(rewards, self._recipe)

        budget = self._batcher.token_budget
        self._lesson = Lesson(groups, advantages, self._recipe, self._rl, budget, self._world)
        metrics = super().step(is_traced)  # which calls `_examples` and `_update`
        self.progress = self.progress.model_copy(update={"deferred": experience.deferred})
        updated = time.perf_counter()

        self._supply.sync()
        times = figures.Times(began, waited, updated, time.perf_counter())

        if self._world.rank == 0:
            shown = figures.shown(groups, rewards.tolist())
            self._job.folder.record_samples({"step": step} | shown)
        return figures.of_step(metrics, experience, rewards, lag, times, self._rl)

    def evaluate(self) -> dict[str, float]:
        groups = self._supply.held_out(self.progress.step)
        return figures.of_held_out(groups, rewards_of(groups, self._rl).tolist(), self._rl)

    def close(self) -> None:
        self._cleanup.close()
        del self._supply, self._frozen

    def _examples(self, step: int) -> Sequence[Example]:
        return self._lesson.examples

    def _update(self, batch: Batch, lr: float) -> StepResult:
        if not batch.targets:
            return StepResult(None, None, skipped=self._lesson.why_empty, is_idle=True)
        reference, lesson = self._reference(batch), self._lesson
        return lesson.teach(self.model, self.optimizer, batch, reference, lr, self._tick)

    def _reference(self, batch: Batch) -> Tensor | None:
        """The starting model's log-probabilities. Under LoRA it is this one without adapters."""
        if not self._rl.kl_weight:
            return None
        model = self._frozen or self.model
        with self.model.without_adapters():
            return log_probs_of(model, batch, self._world, self._rl.temperature)
