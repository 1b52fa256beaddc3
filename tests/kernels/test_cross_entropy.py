"""The public losses, against float64."""

import pytest
import torch
import torch.nn.functional as F

from paceline.api import UserError, kernels
from paceline.planner.cost.memory import LOGITS_AT_ONCE
from tests.support.kernels import TOLERANCES, assert_close_to_float64, random
from tests.support.oracle import error

pytestmark = pytest.mark.gpu

SHAPED = {"temperature": 0.7, "soft_cap": 3.0, "z_loss": 0.1}


def plain_loss(logits, targets, weights=1, reduction="mean", temperature=1, soft_cap=0, z_loss=0):
    logits = (soft_cap * (logits / soft_cap).tanh() if soft_cap else logits) / temperature
    losses = F.cross_entropy(logits, targets, reduction="none")
    losses = weights * (losses + z_loss * logits.logsumexp(1) ** 2 * (targets != -100))
    count = max((targets != -100).sum(), 1)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def targets_for(device, tokens, vocabulary):
    """The first and last entries are among them, and the second is ignored."""
    ids = torch.tensor([vocabulary - 1, -100, 0, 5, 17][:tokens], dtype=torch.int64)
    return ids.to(device), torch.tensor([0.5, 3, 0, 2, -1][:tokens], device=device)


@pytest.mark.parametrize(
    ("tokens", "vocabulary", "layout", "options"),
    [
        (5, 63, "strided", {}),
        (5, 65, "rows apart", SHAPED | {"reduction": "none"}),
        (4, 9001, "dense", {"reduction": "sum"}),
        (0, 64, "dense", {}),
    ],
    ids=str,
)
def test_cross_entropy(device, dtype, tokens, vocabulary, layout, options):
    targets, weights = targets_for(device, tokens, vocabulary)
    assert_close_to_float64(
        lambda logits: kernels.cross_entropy(logits, targets, weights=weights, **options),
        lambda logits: plain_loss(logits, targets, weights, **options),
        random(device, dtype, tokens, vocabulary, layout=layout, scale=3),
        expanded=True,
    )


def test_in_place_the_logits_become_their_gradient_once_the_graph_is_done_with(device, dtype):
    logits, (targets, _) = random(device, dtype, 5, 65), targets_for(device, 5, 65)
    wide = logits.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(plain_loss(wide, targets), wide)
    loss, other_use = kernels.cross_entropy(logits, targets, inplace=True), logits.square().sum()
    for is_kept in (True, False):
        (gradient,) = torch.autograd.grad(loss, logits, retain_graph=is_kept)
        assert error(gradient, expected) < TOLERANCES[dtype]
        assert (gradient.data_ptr() == logits.data_ptr()) != is_kept
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        other_use.backward()


def test_masked_entries_and_nan_at_an_ignored_token_leave_the_loss_finite(device, dtype):
    logits = random(device, dtype, 2, 9001).detach()
    logits[0, :8500], logits[1] = -torch.inf, torch.nan
    targets = torch.tensor([9000, -100], device=device)
    expected = plain_loss(logits[:1].double(), targets[:1])
    assert error(kernels.cross_entropy(logits, targets), expected) < 1e-5


@pytest.mark.parametrize(
    ("tokens", "vocabulary", "layout", "options"),
    [
        (5, 63, "strided", {}),
        (5, 300, "rows apart", SHAPED | {"reduction": "sum"}),
        (5, 300, "dense", SHAPED | {"reduction": "none"}),
        (4, 4200, "dense", {}),
        (0, 64, "dense", {}),
        (0, 64, "dense", {"reduction": "none"}),
    ],
    ids=str,
)
def test_linear_cross_entropy(device, dtype, monkeypatch, tokens, vocabulary, layout, options):
    for kind in LOGITS_AT_ONCE:
        monkeypatch.setitem(LOGITS_AT_ONCE, kind, 2 * vocabulary)
    targets, weights = targets_for(device, tokens, vocabulary)
    assert_close_to_float64(
        lambda hidden, weight, bias: kernels.linear_cross_entropy(
            hidden, weight, targets, bias=bias, weights=weights, **options
        ),
        lambda *layer: plain_loss(F.linear(*layer), targets, weights, **options),
        random(device, dtype, tokens, 65, layout=layout),
        random(device, dtype, vocabulary, 65, layout=layout, scale=0.1),
        random(device, dtype, vocabulary, scale=0.1),
    )


def test_log_probabilities_take_a_gradient_for_each_token(device, dtype):
    targets, _ = targets_for(device, 4, 257)
    assert_close_to_float64(
        lambda hidden, weight: kernels.linear_log_probs(hidden, weight, targets.view(2, 2)),
        lambda *layer: -plain_loss(F.linear(*layer).flatten(0, 1), targets, 1, "none").view(2, 2),
        random(device, dtype, 2, 2, 64),
        random(device, dtype, 257, 64, scale=0.1),
    )


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_many_chunks_round_no_worse_than_one(device, monkeypatch, reduction):
    torch.manual_seed(0)
    layer = [random(device, torch.bfloat16, n, 64, scale=0.4) for n in (1024, 257)]
    wide = [each.detach().double().requires_grad_() for each in layer]
    targets = torch.randint(257, (1024,), device=device)
    expected = torch.autograd.grad(plain_loss(F.linear(*wide), targets, 1, "sum"), wide)

    def errors(chunks):
        for kind in LOGITS_AT_ONCE:
            monkeypatch.setitem(LOGITS_AT_ONCE, kind, 257 * 1024 // chunks)
        loss = kernels.linear_cross_entropy(*layer, targets, reduction=reduction).sum()
        return list(map(error, torch.autograd.grad(loss, layer), expected))

    assert all(many <= 2 * one < 0.02 for many, one in zip(errors(256), errors(1), strict=True))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"targets": [1, 9]}, "The target 9 is outside"),
        ({"targets": [1, -1]}, "The target -1 is outside"),
        ({"targets": [1]}, r"targets must have shape \[2\]"),
        ({"targets": [1.0, 2.0]}, "token ids"),
        ({"weight": [[1.0] * 3] * 9}, r"weight must have shape \[9, 4\]"),
        ({"bias": [1.0]}, "bias"),
        ({"weights": [1.0]}, "weights"),
        ({"temperature": 0}, "temperature"),
        ({"reduction": "average"}, "reduction"),
    ],
)
def test_bad_arguments_are_named(device, options, named):
    given = {"hidden": [[1.0] * 4] * 2, "weight": [[1.0] * 4] * 9, "targets": [1, 2]} | options
    given = {k: torch.tensor(v, device=device) if type(v) is list else v for k, v in given.items()}
    with pytest.raises(UserError, match=named):
        kernels.linear_cross_entropy(**given)
