"""Turn scored groups into the examples and the objective of an update."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.data.loading.batches import Batch, MicroBatch
from paceline.kernels.logits import Scores
from paceline.kernels.loss import TokenLoss
from paceline.parallel.inputs import Objective
from paceline.parallel.model import ParallelModel
from paceline.rl import losses
from paceline.rl.episodes import Episode, Group, as_example
from paceline.rl.losses import Recipe
from paceline.runtime.backend import on_device
from paceline.runtime.world import World
from paceline.spec.settings.sections import RlSettings
from paceline.train.log_probs import Recorder
from paceline.train.optimizer import Optimizer
from paceline.train.step import StepResult, train_step


def rewards_of(groups: Sequence[Group], settings: RlSettings) -> Tensor:
    """(groups, samples): the weighted sums less any penalty, and NaN for those that are missing."""
    weights = list(settings.reward_weights or [1.0] * len(settings.rewards))
    totals = [[each.total_reward(weights) for each in group.episodes] for group in groups]
    penalty = losses.overlong_penalty(
        _lengths(groups), settings.max_tokens, settings.overlong_tokens
    )
    return torch.tensor(totals, dtype=torch.float64) - penalty


class Lesson:
    """What one step's groups teach: the examples to run, and each of their targets' loss.

    Episodes whose gradient would be zero are counted in the average, and not computed.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        advantages: Tensor,
        recipe: Recipe,
        settings: RlSettings,
        token_budget: int,
        world: World,
    ) -> None:
        self._recipe, self._settings, self._world = recipe, settings, world
        lengths, weights = _lengths(groups), torch.zeros_like(advantages)
        if settings.cut_off == "mask":
            lengths *= torch.tensor([[not x.is_cut_off for x in each.episodes] for each in groups])
        counted = advantages.any(1) | (not settings.drop_flat_groups)
        weights[counted] = losses.token_weights(
            lengths[counted].flatten(), recipe.average, settings.max_tokens
        ).view(-1, lengths.shape[1])
        is_taught = (lengths * weights > 0) & ((advantages != 0) | (recipe.kl_weight > 0))
        taught = [
            [episode for episode, is_in in zip(group.episodes, row, strict=True) if is_in]
            for group, row in zip(groups, is_taught.tolist(), strict=True)
        ]
        self._has_signal = bool(advantages.any())
        parts = (part for each in taught for part in _within(each, token_budget))
        # With no signal at all there is no step, even for the KL term.
        self.examples = [as_example(part) for part in parts] if self._has_signal else []
        self._advantages, self._weights = (
            on_device(
                x[is_taught].repeat_interleave(lengths[is_taught]).float().numpy(), world.device
            )
            for x in (advantages, weights)
        )
        sampled = [value for some in taught for each in some for value in each.log_probs]
        self._sampled = on_device(np.array(sampled, np.float32), world.device)

    @property
    def why_empty(self) -> str:
        """For a lesson without examples."""
        if self._has_signal:
            return "every completion with a signal was cut off, and rl.cut_off masks those"
        return "no group has a signal, as its rewards are all alike or failed"

    def teach(
        self,
        model: ParallelModel,
        optimizer: Optimizer,
        batch: Batch,
        reference: Tensor | None,
        lr: float,
        tick: Callable[[], None],
    ) -> StepResult:
        """Make `rl.passes` updates on the batch of its examples. The result is the first's."""
        seen, results = list[Tensor](), []

        def figures() -> dict[str, Tensor]:
            seen.append(recorder.log_probs())
            return self._figures(seen, reference) if len(seen) == self._settings.passes else {}

        for _ in range(self._settings.passes):
            recorder = Recorder(batch, self._world)
            objective = recorder.watching(self.objective(next(iter(seen), None), reference))
            results.append(train_step(model, optimizer, batch, objective, lr, figures))
            tick()
        own = {name: each.item() for name, each in results[-1].figures.items()}
        return dataclasses.replace(results[0], metrics=results[0].metrics | own)

    def objective(self, old: Tensor | None, reference: Tensor | None) -> Objective:
        """From the old and the reference log-probabilities of all targets.

        The first pass has no `old`, as the old policy is the one in hand.
        """

        def for_micro_batch(batch: MicroBatch) -> TokenLoss:
            places = on_device(batch.target_places, self._world.device)

            def loss(scores: Scores, chunk: slice) -> Tensor:
                at, log_probs = places[chunk], scores.log_probs
                return self._weights[at] * losses.policy_loss(
                    log_probs,
                    log_probs.detach() if old is None else old[at],
                    self._sampled[at],
                    None if reference is None else reference[at],
                    self._advantages[at],
                    self._recipe,
                )

            return loss

        return Objective(for_micro_batch, temperature=self._settings.temperature)

    def _figures(self, passes: Sequence[Tensor], reference: Tensor | None) -> dict[str, Tensor]:
        """From the log-probabilities that each pass saw."""
        old, recipe = passes[0], self._recipe
        gap = old - self._sampled
        clipped = [losses.is_clipped(each, old, self._advantages, recipe) for each in passes]
        figures = {
            "clipped_share": torch.stack(clipped).float().mean(),
            "capped_share": (gap.exp() > recipe.importance_cap).float().mean(),
            "log_prob_gap": gap.abs().mean(),
            "max_log_prob_gap": gap.abs().max(),
        }
        if reference is not None:
            figures["kl"] = losses.kl_estimate(old, reference).mean()
        return figures


def _lengths(groups: Sequence[Group]) -> Tensor:
    return torch.tensor([[len(each.drawn) for each in group.episodes] for group in groups])


def _within(episodes: list[Episode], budget: int) -> Iterator[list[Episode]]:
    """A group that is too much for one micro-batch goes in parts, each with the prompt."""
    part: list[Episode] = []
    size = 0
    for each in episodes:
        shared, own = each.drawn[0] - 1, each.drawn[-1] - each.drawn[0] + 1
        if part and shared + size + own > budget:
            yield part
            part, size = [], 0
        part, size = [*part, each], size + own
    if part:
        yield part
