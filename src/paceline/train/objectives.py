"""What training minimises: a function of the log-probabilities of the target tokens."""

from paceline.kernels.loss import negative_log_likelihood
from paceline.parallel.model import Objective


def next_token(targets: int) -> Objective:
    """Cross-entropy, divided once by the number of targets on all ranks together."""
    return lambda _: negative_log_likelihood(1 / targets)
