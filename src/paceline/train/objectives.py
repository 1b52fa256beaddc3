"""What training minimises: a function of the log-probabilities of the target tokens."""

from paceline.data.batches import Batch
from paceline.kernels.loss import negative_log_likelihood
from paceline.parallel.inputs import Objective


def next_token(batch: Batch, balance_weight: float = 0.0) -> Objective:
    """Cross-entropy, divided once by the number of targets on all ranks together."""
    token_loss = negative_log_likelihood(1 / max(batch.targets, 1))
    return Objective(lambda _: token_loss, balance_weight / batch.tokens)
