"""What training minimises: a function of the log-probabilities of the target tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from paceline.data.loading.batches import Batch, MicroBatch
from paceline.data.loading.example import Example
from paceline.kernels.logits import Scores
from paceline.kernels.loss import TokenLoss, negative_log_likelihood
from paceline.parallel.inputs import Objective
from paceline.runtime.backend import on_device


def next_token(batch: Batch, balance_weight: float = 0.0) -> Objective:
    """Cross-entropy, divided once by the number of targets on all ranks together."""
    token_loss = negative_log_likelihood(1 / max(batch.targets, 1))
    return Objective(lambda _: token_loss, balance_weight / batch.tokens)


def dpo_loss(policy: Tensor, reference: Tensor, beta: float) -> Tensor:
    """For each pair, from the log-probabilities (pairs, 2) of its chosen and rejected side."""
    gains = policy - reference
    return -logsigmoid(beta * (gains[:, 0] - gains[:, 1]))


def preference(
    pairs: Sequence[Example], reference: NDArray[np.float64], beta: float, device: torch.device
) -> Objective:
    """The mean of `dpo_loss` over a step's pairs."""
    sides = documents_of_targets(pairs)

    def for_micro_batch(batch: MicroBatch) -> TokenLoss:
        theirs = sides[batch.target_places]
        here, places = np.unique(theirs // 2, return_inverse=True)
        owners, before = (on_device(x, device) for x in (2 * places + theirs % 2, reference[here]))

        def loss(scores: Scores, _: slice) -> Tensor:
            # The sums are in the thousands, and what matters is their difference.
            sums = before.new_zeros(before.numel()).index_add(0, owners, scores.log_probs.double())
            return dpo_loss(sums.view_as(before), before, beta).float() / len(pairs)

        return loss

    return Objective(for_micro_batch, is_local=False)


def documents_of_targets(examples: Sequence[Example]) -> NDArray[np.int64]:
    """For each of a step's targets, the number of its document."""
    counts = [count for example in examples for count in example.targets]
    return np.repeat(np.arange(len(counts)), counts)
