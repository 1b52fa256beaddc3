"""LoRA on a merged projection, and the loss in one pass, on each device's path against float64."""

import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.linear import Adapters, linear
from paceline.kernels.logits import LogitTransform
from paceline.kernels.loss import Head, linear_loss
from tests.support.kernels import assert_close_to_float64, random

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "spans", [[(0, 12)], [(5, 8)], [(0, 5), (8, 12)], [(0, 5), (5, 8), (8, 12)]], ids=str
)
def test_each_adapter_adds_to_its_own_outputs(device, dtype, spans):
    sizes = [stop - start for start, stop in spans]

    def fused(x, weight, bias, a, b):
        return linear(x, weight, bias, Adapters(a, b, [slice(*each) for each in spans], 1.5))

    def plain(x, weight, bias, a, b):
        factors = zip(spans, b.split(sizes), a.split(2), strict=True)
        change = sum(
            F.pad(up @ down, (0, 0, start, 12 - stop)) for (start, stop), up, down in factors
        )
        return F.linear(x, weight + 1.5 * change, bias)

    shapes = [(7, 63), (12, 63), (12,), (2 * len(spans), 63), (sum(sizes), 2)]
    assert_close_to_float64(fused, plain, *(random(device, dtype, *each) for each in shapes))


@pytest.mark.parametrize(
    "shaping", [LogitTransform(), LogitTransform(0.7, 3.0)], ids=["plain", "capped"]
)
@pytest.mark.parametrize("vocabulary", [384, 16384 + 128])
def test_a_loss_of_the_log_probabilities_alone(device, dtype, vocabulary, shaping, monkeypatch):
    monkeypatch.setattr("paceline.kernels.loss._CPU_TILE", vocabulary)  # as on a GPU
    targets, weights = (
        torch.tensor([0, 17, vocabulary - 1, 5], device=device),
        torch.tensor([0.5, 2, -1, 0], device=device),
    )

    def token_loss(log_probs, chunk):
        return weights[chunk] * (log_probs / 8).exp()

    def fused(hidden, weight, bias):
        head = Head(weight, bias, shaping)
        return linear_loss(
            hidden, head, targets, lambda x, at: token_loss(x.log_probs, at), chunk_tokens=3
        )

    def plain(hidden, weight, bias):
        logits, cap = F.linear(hidden, weight, bias), shaping.soft_cap
        logits = (cap * (logits / cap).tanh() if cap else logits) / shaping.temperature
        return token_loss(-F.cross_entropy(logits, targets, reduction="none"), slice(None)).sum()

    shapes = [(4, 16), (vocabulary, 16), (vocabulary,)]
    assert_close_to_float64(fused, plain, *(random(device, dtype, *x, scale=0.4) for x in shapes))
