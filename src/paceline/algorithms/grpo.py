"""GRPO and its kin: sample groups of completions, and push towards the better ones in each.

GRPO is from DeepSeekMath (arXiv 2402.03300), DAPO from arXiv 2503.14476, Dr. GRPO from
arXiv 2503.20783 and RLOO from arXiv 2402.14740.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.checkpoint.run_state import Progress
from paceline.data.loading.loader import DataLoader
from paceline.parallel.loss import LogProbs, Loss
from paceline.rl import metrics
from paceline.rl.colocated import Colocated
from paceline.rl.controller import RolloutController
from paceline.rl.episodes import Episode, Group, as_example
from paceline.rl.worker import RolloutWorker
from paceline.runtime.backend import on_device
from paceline.runtime.stopwatch import STOPWATCH
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import RlSettings, RunSettings
from paceline.train.algorithm import Algorithm
from paceline.train.module import StepResult, TrainModule

Average = Literal["sequence", "token", "constant", "sum"]


class Recipe(NamedTuple):
    average: Average
    scale_advantages: bool
    clip_high: float = 0.2
    leaves_one_out: bool = False
    clip_low: float = 0.2
    kl_weight: float = 0.0
    importance_cap: float = 2.0

    @classmethod
    def of(cls, settings: RunSettings) -> "Recipe":
        given = settings.rl.model_dump(include=set(cls._fields), exclude_none=True)
        return RECIPES[settings.training.objective]._replace(**given)


RECIPES = {
    "grpo": Recipe("sequence", scale_advantages=True),
    "dapo": Recipe("token", scale_advantages=True, clip_high=0.28),
    "dr_grpo": Recipe("constant", scale_advantages=False),
    "rloo": Recipe("sum", scale_advantages=False, leaves_one_out=True),
}


class Grpo(Algorithm):
    def __init__(self, *arguments: Any) -> None:
        """The rewards are loaded first, so that a mistake in them shows before the model loads."""
        super().__init__(*arguments)
        self._rl, self._recipe = self.settings.rl, Recipe.of(self.settings)
        self._folder, self._cleanup = RunFolder.at(self.settings.output.dir), ExitStack()

        def open_controller() -> RolloutController:
            given = self._rl, self.inputs.source, self.inputs.data, self._folder
            return self._cleanup.enter_context(closing(RolloutController(*given)))

        self._controller = self.world.agree(lambda: None if self.world.rank else open_controller())

    def setup(self, model: TrainModule, data: DataLoader, progress: Progress) -> None:
        super().setup(model, data, progress)
        self._deferred = progress.deferred
        if self._controller:
            self._controller.resume(data, progress.deferred)
        if self._rl.kl_weight:
            model.add_reference()
        kind: type[RolloutWorker] = Colocated
        if self._rl.placement == "apart":
            from paceline.rl.disaggregated import Disaggregated  # Ray is an extra

            kind = Disaggregated
        self._worker = kind(self.settings, model.model, data, self.watchdog, self._controller)
        self._cleanup.enter_context(closing(self._worker)).start()

    def step(self, step: int) -> StepResult:
        began = time.perf_counter()
        with STOPWATCH.paused():
            rollouts = self._worker.rollout(step)
            waited, groups, self._deferred = time.perf_counter(), rollouts.groups, rollouts.deferred
            rewards = rewards_of(groups, self._rl)
            advantage = advantages(rewards, self._recipe)
            loss = PolicyLoss(groups, advantage, self._recipe, self._rl, self.model)
        result = self.update(loss, step)
        updated = time.perf_counter()
        with STOPWATCH.paused():
            self._worker.update_weights()
            ended, table = time.perf_counter(), rewards.tolist()
            if self.world.rank == 0:
                self._folder.record_samples({"step": step} | metrics.shown(groups, table))
            own = metrics.of_rollouts(rollouts, table, self._rl)
        own |= {
            "trained_tokens": result.batch.tokens,
            "flat_share": 1 - has_signal(rewards).double().mean().item(),
        }
        own |= {"wait_s": waited - began, "update_s": updated - waited, "sync_s": ended - updated}
        own |= {"step_time_s": ended - began, "tokens_per_s": own["tokens"] / (ended - began)}
        return result.with_metrics(own)

    def update(self, loss: "PolicyLoss", step: int) -> StepResult:
        """Make `rl.passes` updates on one step's completions. The result is the first's."""
        batch, results = self.model.batch(loss.examples, step), []
        if not batch.targets:
            return StepResult(batch, skipped=loss.why_empty, is_idle=True)
        if self._recipe.kl_weight:
            loss.reference = self.model.log_probs(batch, loss.temperature, reference=True)
        for _ in range(self._rl.passes):
            results.append(self.model.update(batch, loss))
            self.watchdog.tick()
        return results[0].with_metrics({name: x.item() for name, x in results[-1].outputs.items()})

    def evaluate(self, step: int) -> dict[str, float]:
        groups = self._worker.held_out(step)
        return metrics.of_held_out(groups, rewards_of(groups, self._rl).tolist(), self._rl)

    def state_dict(self) -> dict[str, Any]:
        return {"deferred": self._deferred}

    def close(self) -> None:
        self._cleanup.close()
        vars(self).pop("_worker", None)  # whose engine has a copy of the weights


class PolicyLoss(Loss):
    """The clipped policy-gradient loss of one step's groups, with the examples that it is for.

    Episodes whose gradient would be zero are counted in the average, and not computed.
    """

    needs_log_probs = True

    def __init__(
        self,
        groups: Sequence[Group],
        advantages: Tensor,
        recipe: Recipe,
        settings: RlSettings,
        model: TrainModule,
    ) -> None:
        self._recipe, self._settings, self.temperature = recipe, settings, settings.temperature
        self.reference: Tensor | None = None
        """The reference model's log-probabilities (targets,), if there is a KL term."""
        self._passes: list[Tensor] = []
        """The log-probabilities that each pass so far has seen. The first are the old policy's."""
        lengths, weights = _lengths(groups), torch.zeros_like(advantages)
        if settings.cut_off == "mask":
            lengths *= torch.tensor([[not x.is_cut_off for x in each.episodes] for each in groups])
        counted = advantages.any(1) | (not settings.drop_flat_groups)
        weights[counted] = token_weights(
            lengths[counted].flatten(), recipe.average, settings.max_tokens
        ).view(-1, lengths.shape[1])
        is_trained = (lengths * weights > 0) & ((advantages != 0) | (recipe.kl_weight > 0))
        trained = [
            [episode for episode, is_in in zip(group.episodes, row, strict=True) if is_in]
            for group, row in zip(groups, is_trained.tolist(), strict=True)
        ]
        self._has_signal = bool(advantages.any())
        parts = (part for each in trained for part in _within(each, model.batcher.token_budget))
        # With no signal at all there is no step, even for the KL term.
        self.examples = [as_example(part) for part in parts] if self._has_signal else []
        repeats = lengths[is_trained]
        self._advantages, self._weights = (
            on_device(x[is_trained].repeat_interleave(repeats).float().numpy(), model.device)
            for x in (advantages, weights)
        )
        sampled = [value for some in trained for each in some for value in each.log_probs]
        self._sampled = on_device(np.array(sampled, np.float32), model.device)

    @property
    def why_empty(self) -> str:
        """Why there are no examples, if there are none."""
        if self._has_signal:
            return "every completion with a signal was cut off, and rl.cut_off masks those"
        return "no group has a signal, as its rewards are all alike or failed"

    def __call__(self, log_probs: Tensor, index: Tensor) -> Tensor:
        old = self._passes[0][index] if self._passes else log_probs.detach()
        reference = None if self.reference is None else self.reference[index]
        given = old, self._sampled[index], reference, self._advantages[index], self._recipe
        return self._weights[index] * policy_loss(log_probs, *given)

    def outputs(self, log_probs: LogProbs) -> dict[str, Tensor]:
        self._passes.append(log_probs.all())
        if len(self._passes) < self._settings.passes:
            return {}
        old, recipe = self._passes[0], self._recipe
        gap = old - self._sampled
        clipped = [is_clipped(each, old, self._advantages, recipe) for each in self._passes]
        return {
            "clipped_share": torch.stack(clipped).float().mean(),
            "capped_share": (gap.exp() > recipe.importance_cap).float().mean(),
            "log_prob_gap": gap.abs().mean(),
            "max_log_prob_gap": gap.abs().max(),
        } | ({} if self.reference is None else {"kl": kl_estimate(old, self.reference).mean()})


def rewards_of(groups: Sequence[Group], settings: RlSettings) -> Tensor:
    """(groups, samples): the weighted sums less any penalty, and NaN for those that are missing."""
    weights = list(settings.reward_weights or [1.0] * len(settings.rewards))
    totals = [[each.total_reward(weights) for each in group.episodes] for group in groups]
    penalty = overlong_penalty(_lengths(groups), settings.max_tokens, settings.overlong_tokens)
    return torch.tensor(totals, dtype=torch.float64) - penalty


def advantages(rewards: Tensor, recipe: Recipe) -> Tensor:
    """The advantages of rewards (groups, samples). One that is NaN gets 0, and moves no other."""
    counts = (~rewards.isnan()).sum(1, keepdim=True)
    centred = (rewards - rewards.nanmean(1, keepdim=True)).nan_to_num(0)
    deviations = (centred.square().sum(1, keepdim=True) / (counts - 1)).sqrt()
    if recipe.leaves_one_out:  # the distance from the mean of the others
        centred = centred * counts / (counts - 1)
    if recipe.scale_advantages:
        centred = centred / (deviations + 1e-4)
    return centred.where(has_signal(rewards)[:, None], 0)


def has_signal(rewards: Tensor) -> Tensor:
    """For each group, whether two of its rewards differ."""
    return rewards.nan_to_num(-torch.inf).amax(1) > rewards.nan_to_num(torch.inf).amin(1)


def overlong_penalty(lengths: Tensor, max_tokens: int, over: int) -> Tensor:
    """DAPO's penalty, from 0 to 1 over the last `over` tokens that a completion may have."""
    return ((lengths - (max_tokens - over)) / max(over, 1)).clamp(0, 1)


def token_weights(lengths: Tensor, average: Average, max_tokens: int) -> Tensor:
    """What each token of each completion counts for. One that is masked has a length of 0."""
    divisors = {
        "sequence": len(lengths) * lengths,
        "token": lengths.sum().expand_as(lengths),
        "constant": torch.full_like(lengths, len(lengths) * max_tokens),
        "sum": torch.full_like(lengths, len(lengths)),
    }
    return 1 / divisors[average].clamp(min=1).double()


def policy_loss(
    log_probs: Tensor,
    old: Tensor,
    sampled: Tensor,
    reference: Tensor | None,
    advantage: Tensor,
    recipe: Recipe,
) -> Tensor:
    """Each token's loss. `old` is from before the step's first update, `sampled` the sampler's."""
    ratio = (log_probs - old).exp()
    clipped = ratio.clamp(1 - recipe.clip_low, 1 + recipe.clip_high)
    importance = (old - sampled).exp().clamp(max=recipe.importance_cap)
    loss = -importance * torch.minimum(ratio * advantage, clipped * advantage)
    if reference is None:
        return loss
    # The ratio makes the estimate's gradient unbiased too (DeepSeek-V3.2, arXiv 2512.02556).
    return loss + recipe.kl_weight * ratio * kl_estimate(log_probs, reference)


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3, which is never negative."""
    gap = reference - log_probs
    return gap.exp() - gap - 1


def is_clipped(log_probs: Tensor, old: Tensor, advantage: Tensor, recipe: Recipe) -> Tensor:
    ratio = (log_probs - old).exp()
    too_high, too_low = ratio > 1 + recipe.clip_high, ratio < 1 - recipe.clip_low
    return (too_high & (advantage > 0)) | (too_low & (advantage < 0))


def _lengths(groups: Sequence[Group]) -> Tensor:
    return torch.tensor([[len(x.sampled_positions) for x in group.episodes] for group in groups])


def _within(episodes: list[Episode], budget: int) -> Iterator[list[Episode]]:
    """A group that is too much for one micro-batch goes in parts, each with the prompt."""
    part: list[Episode] = []
    size = 0
    for each in episodes:
        first, last = each.sampled_positions[0], each.sampled_positions[-1]
        shared, own = first - 1, last - first + 1
        if part and shared + size + own > budget:
            yield part
            part, size = [], 0
        part, size = [*part, each], size + own
    if part:
        yield part
