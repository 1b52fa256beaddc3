"""The maths of GRPO and its kin, as plain functions of tensors.

GRPO is from DeepSeekMath (arXiv 2402.03300), DAPO from arXiv 2503.14476, Dr. GRPO from
arXiv 2503.20783 and RLOO from arXiv 2402.14740.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from paceline.spec.settings.sections import RunSettings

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


def advantages(rewards: Tensor, recipe: Recipe) -> Tensor:
    """For rewards (groups, samples). One that is NaN is missing: it gets 0, and moves no other."""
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
    """From 0 to 1 over the last so many tokens that a completion may have."""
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
    """For each token. `old` is from before the step's first update, and `sampled` the sampler's."""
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
