import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.kernels.gradients import GradientSink
from paceline.kernels.logits import Scores
from paceline.kernels.loss import Head, linear_loss, negative_log_likelihood
from tests.support.oracle import error


def inputs(tokens, vocabulary=257, width=64, dtype=torch.float32):
    torch.manual_seed(0)
    hidden, head = torch.randn(tokens, width), torch.randn(vocabulary, width) * 0.2
    return (
        hidden.to(dtype).requires_grad_(),
        head.requires_grad_(),
        torch.randint(vocabulary, (tokens,)),
    )


def exact(hidden, head, targets, token_loss):
    hidden, head = (each.detach().double().requires_grad_() for each in (hidden, head))
    log_probs = (hidden @ head.T).log_softmax(1).gather(1, targets[:, None]).squeeze(1)
    loss = token_loss(Scores(log_probs, None), slice(None)).sum()
    return loss, *torch.autograd.grad(loss, (hidden, head))


@pytest.mark.parametrize("chunk_tokens", [1, 3, None])
@pytest.mark.parametrize(
    "token_loss",
    [
        negative_log_likelihood(torch.tensor([0, 2, -1, 0.5])),
        lambda scores, _: (scores.log_probs + 6).exp().clamp(max=1.2),
    ],
    ids=["a weight for each token", "not linear"],
)
def test_loss_and_gradients_equal_float64(token_loss, chunk_tokens):
    hidden, head, targets = inputs(4)
    loss = linear_loss(hidden, Head(head), targets, token_loss, chunk_tokens=chunk_tokens)
    (3 * loss).backward()
    actual = (loss, hidden.grad / 3, head.grad / 3)
    for one, expected in zip(actual, exact(hidden, head, targets, token_loss), strict=True):
        assert error(one, expected) < 1e-5


def test_a_sink_adds_to_the_gradient_that_is_there():
    hidden, head, targets = inputs(700, vocabulary=9001)
    for _ in range(2):
        linear_loss(
            hidden, Head(head), targets, negative_log_likelihood(), sink=GradientSink()
        ).backward()
    assert error(head.grad, 2 * exact(hidden, head, targets, negative_log_likelihood())[2]) < 1e-5


def test_evaluating_leaves_no_gradient():
    hidden, head, targets = inputs(4)
    with torch.no_grad():
        linear_loss(hidden, Head(head), targets, negative_log_likelihood(), sink=GradientSink())
    assert head.grad is None


def test_no_targets_give_zero_loss_and_zero_gradients():
    hidden, head, targets = inputs(0)
    loss = linear_loss(hidden, Head(head), targets, negative_log_likelihood())
    loss.backward()
    assert loss == 0 and head.grad.equal(torch.zeros_like(head))


def test_large_logits_do_not_overflow():
    hidden, head, targets = inputs(4)
    loss = linear_loss(hidden * 1e3, Head(head), targets, negative_log_likelihood())
    assert error(loss, exact(hidden * 1e3, head, targets, negative_log_likelihood())[0]) < 1e-5


@pytest.mark.parametrize("head_type", [torch.float32, torch.bfloat16])
def test_many_chunks_round_the_head_gradient_no_worse_than_one(head_type):
    def head_error(chunk_tokens):
        hidden, head, targets = inputs(1024, dtype=torch.bfloat16)
        head = head.detach().bfloat16().to(head_type).requires_grad_()
        token_loss, sink = negative_log_likelihood(), GradientSink()
        linear_loss(
            hidden, Head(head), targets, token_loss, sink=sink, chunk_tokens=chunk_tokens
        ).backward()
        return error(head.grad, exact(hidden, head, targets, token_loss)[2])

    assert head_error(4) <= 2 * head_error(1024) < 0.02


def test_the_whole_logits_never_exist():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, head, targets = inputs(2000, vocabulary=30000, width=8)
    with Watch():
        linear_loss(hidden, Head(head), targets, negative_log_likelihood()).backward()
    assert 30000 < max(sizes) <= 2000 * 30000 / 3
