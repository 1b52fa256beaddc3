"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290)."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.data.loading.batches import Batch
from paceline.data.loading.example import Example
from paceline.runtime.world import World
from paceline.train.building import fill_with_first
from paceline.train.job import Job
from paceline.train.log_probs import log_probs_of, recorded_step
from paceline.train.objectives import documents_of_targets, dpo_loss, preference
from paceline.train.reference import ReferenceFile
from paceline.train.step import StepResult
from paceline.train.trainer import Trainer

logger = logging.getLogger(__name__)

_KEEP_EVERY_S = 60.0


class PreferenceTrainer(Trainer):
    """The starting weights score every pair before step 1, so there is never a second model."""

    def __init__(self, job: Job, world: World, tick: Callable[[], None]) -> None:
        super().__init__(job, world, tick)
        data, file = job.data, ReferenceFile(job)
        self._beta = job.settings.dpo.beta
        self._held_out = [n + len(data.train) * bool(data.eval) for n in data.held_out_part[1]]
        self._reference = world.first(file.read)
        to_come = data.indices_after(self.progress.step)
        needed = np.array([*dict.fromkeys([*to_come, *self._held_out])], np.int64)
        if missing := needed[np.isnan(self._reference[needed, 0])].tolist():
            self._find_reference(missing, file)

    def evaluate(self) -> dict[str, float]:
        policy = np.concatenate([each for _, each in self._score(self._held_out)])
        reference = self._reference[self._held_out]
        loss = dpo_loss(torch.from_numpy(policy), torch.from_numpy(reference), self._beta)
        return {"loss": loss.mean().item()} | self._metrics(policy, reference)

    def _examples(self, step: int) -> Sequence[Example]:
        self._numbers = self._job.data.indices(step)
        self._pairs = [self._pair(number) for number in self._numbers]
        return self._pairs

    def _update(self, batch: Batch, lr: float) -> StepResult:
        reference = self._reference[self._numbers]
        objective = preference(self._pairs, reference, self._beta, self._world.device)
        result = recorded_step(self.model, self.optimizer, batch, objective, lr, self._world)
        metrics = self._metrics(_sums(self._pairs, result.figures["log_probs"]), reference)
        return dataclasses.replace(result, metrics=result.metrics | metrics)

    def _metrics(
        self, policy: NDArray[np.float64], reference: NDArray[np.float64]
    ) -> dict[str, float]:
        chosen, rejected = self._beta * (policy - reference).T
        return {
            "accuracy": float((chosen > rejected).mean()),
            "margin": float((chosen - rejected).mean()),
            "chosen_reward": float(chosen.mean()),
            "rejected_reward": float(rejected.mean()),
        }

    def _find_reference(self, numbers: list[int], file: ReferenceFile) -> None:
        """Score these pairs. A resumed run takes the starting weights back for as long."""
        is_first, done = self._world.rank == 0, 0
        began = kept = time.monotonic()
        if is_first:
            logger.info("Scoring %s pairs with the starting model.", f"{len(numbers):,}")
        if self.progress.step:
            fill_with_first(self.model, self._job)
        for some, sums in self._score(numbers):
            self._reference[some], done = sums, done + len(some)
            if is_first and done < len(numbers) and time.monotonic() - kept > _KEEP_EVERY_S:
                logger.info("Scored %s.", f"{done:,}")
                file.write(self._reference)
                kept = time.monotonic()
        if is_first:
            file.write(self._reference)
            duration_s = time.monotonic() - began
            self._job.folder.record_event("reference_scored", pairs=done, duration_s=duration_s)
        if self.progress.step:
            restored = self.saver.restore()
            assert restored == self.progress, "it has just been read"

    def _score(self, numbers: list[int]) -> Iterator[tuple[list[int], NDArray[np.float64]]]:
        size = self._job.data.order.batch_size
        for start in range(0, len(numbers), size):
            pairs = [self._pair(number) for number in numbers[start : start + size]]
            log_probs = log_probs_of(self.model, self._batcher(pairs), self._world)
            self._tick()
            yield numbers[start : start + size], _sums(pairs, log_probs)

    def _pair(self, number: int) -> Example:
        train, held_out = self._job.data.train, self._job.data.eval
        return held_out[number - len(train)] if held_out and number >= len(train) else train[number]


def _sums(pairs: Sequence[Example], log_probs: Tensor) -> NDArray[np.float64]:
    """(pairs, 2): the log-probability of each side, from those of its targets."""
    sums = np.bincount(documents_of_targets(pairs), log_probs.double().cpu().numpy())
    return sums.astype(np.float64).reshape(-1, 2)
