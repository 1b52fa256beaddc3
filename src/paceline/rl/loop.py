"""The loop of reinforcement learning: sample, score, find the advantages, update, sync."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from torch import Tensor

from paceline.data.batches import Batch
from paceline.data.example import Example
from paceline.rl import figures, losses
from paceline.rl.controller import Controller, Experience
from paceline.rl.episodes import Group
from paceline.rl.lesson import Lesson, rewards_of
from paceline.rl.placement import Placement, Together
from paceline.rl.sampler import Sampler
from paceline.rl.scoring import reward_names
from paceline.runtime.world import World
from paceline.train.job import Job
from paceline.train.log_probs import Recorder, log_probs_of
from paceline.train.step import StepResult, train_step
from paceline.train.trainer import Trainer


class PolicyTrainer(Trainer):
    def __init__(self, job: Job, world: World, tick: Callable[[], None]) -> None:
        self._rl, self._recipe = job.settings.rl, losses.Recipe.of(job.settings)
        with ExitStack() as cleanup:
            start = partial(Controller, job.settings, job.source, job.data, job.folder)
            self._controller = world.agree(
                lambda: None if world.rank else cleanup.enter_context(closing(start()))
            )
            super().__init__(job, world, tick)
            if self._controller:
                self._controller.deferred = self.progress.deferred
            needs_copy = self._rl.kl_weight and not job.settings.lora.rank
            self._frozen = self._starting_model() if needs_copy else None
            self._placement = cleanup.enter_context(closing(self._place()))
            self._placement.sync()
            self._begun: deque[tuple[int, Callable[[], Experience]]] = deque()
            self._cleanup = cleanup.pop_all()

    def step(self, is_traced: bool = False) -> dict[str, Any]:
        job, rl, step = self._job, self._rl, self.progress.step + 1
        began = time.perf_counter()

        # Sample and score. Apart, later steps' sampling is begun too, and goes on meanwhile.
        last = min(step + self._placement.ahead, job.data.order.steps)
        for later in range(step + len(self._begun), last + 1):
            self._begun.append((step, self._placement.begin(partial(self._experience, later))))
        begun_at, wait = self._begun.popleft()
        experience = wait()
        groups, waited = experience.played.groups, time.perf_counter()

        rewards = rewards_of(groups, rl)
        advantages = losses.advantages(rewards, self._recipe)

        budget = self._batcher.token_budget
        self._lesson = Lesson(groups, advantages, self._recipe, rl, budget, self._world.device)
        self._has_signal = bool(advantages.any())
        metrics = super().step(is_traced)
        self.progress = self.progress.model_copy(update={"deferred": experience.deferred})
        updated = time.perf_counter()

        self._placement.sync()
        synced = time.perf_counter()

        if self._world.rank == 0:
            job.folder.record_samples({"step": step} | figures.shown(groups, rewards.tolist()))
        metrics |= {"trained_tokens": metrics["tokens"]} | figures.of_round(experience, rl)
        return (
            metrics
            | figures.of_samples(groups, rewards.tolist())
            | {
                "flat_share": 1 - losses.has_signal(rewards).double().mean().item(),
                "lag": step - begun_at,
                "wait_s": waited - began,
                "update_s": updated - waited,
                "sync_s": synced - updated,
                "step_time_s": synced - began,
                "tokens_per_s": metrics["tokens"] / (synced - began),
            }
        )

    def evaluate(self) -> dict[str, float]:
        groups = self._placement.begin(partial(self._held_out, self.progress.step))()
        rewards = rewards_of(groups, self._rl).tolist()
        return figures.of_held_out(groups, rewards, reward_names(self._rl)[0], self._rl)

    def close(self) -> None:
        self._cleanup.close()
        del self._placement, self._frozen

    def _examples(self, step: int) -> Sequence[Example]:
        return self._lesson.examples if self._has_signal else []

    def _update(self, batch: Batch, lr: float) -> StepResult:
        if not batch.targets:
            why = "every completion with a signal was cut off, and rl.cut_off masks those"
            why = (
                why
                if self._has_signal
                else "no group has a signal, as its rewards are all alike or failed"
            )
            return StepResult(None, None, skipped=why, is_idle=True)
        reference, seen, results = self._reference(batch), list[Tensor](), []
        for _ in range(self._rl.passes):
            recorder = Recorder(batch, self._world)
            objective = recorder.watching(self._lesson.objective(next(iter(seen), None), reference))
            results.append(train_step(self.model, self.optimizer, batch, objective, lr))
            seen.append(recorder.log_probs())
            self._tick()
        metrics = results[0].metrics | self._lesson.metrics(seen, reference)
        return dataclasses.replace(results[0], metrics=metrics)

    def _reference(self, batch: Batch) -> Tensor | None:
        """Under LoRA, the starting model is this one without its adapters."""
        if not self._rl.kl_weight:
            return None
        with self.model.without_adapters():
            return log_probs_of(
                self._frozen or self.model, batch, self._world, self._rl.temperature
            )

    def _experience(self, step: int, sampler: Sampler) -> Experience:
        assert self._controller is not None
        return self._controller.experience(step, sampler)

    def _held_out(self, step: int, sampler: Sampler) -> list[Group]:
        assert self._controller is not None
        return self._controller.held_out(step, sampler)

    def _place(self) -> Placement:
        if self._rl.placement == "together":
            return Together(self._job, self._world, self.model, self._tick)
        from paceline.rl.apart import Apart  # Ray is an extra

        return Apart(self._job, self._world, self.model, self._tick)
