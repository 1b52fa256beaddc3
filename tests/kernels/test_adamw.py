"""The update's two kernels, against float64."""

import pytest
import torch

from paceline.kernels.adamw import adamw_update, sum_of_squares
from tests.support.oracle import error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("dtype")]  # on each version of the kernels

SIZES = (8200, 37, 2048)
RATES = {"lr": 0.01, "beta1": 0.9, "beta2": 0.95, "eps": 1e-3}


def tensors(device, dtype=torch.float32, sizes=SIZES):
    """The last does not start on a multiple of 16 bytes."""
    made = [torch.randn(size + 1, device=device).to(dtype) for size in sizes]
    return [*(each[:-1] for each in made[:-1]), made[-1][1:]]


def state(device, weights=torch.float32, gradients=torch.float32, moments=torch.float32):
    first, second = tensors(device, moments), [x.abs_() for x in tensors(device, moments)]
    return [tensors(device, weights), tensors(device, gradients), first, second]


def update(lists, copies=(), divisor=2.0, decays=(0.3, 0.0, 0.3), seed=0, step=3.0, **rates):
    divisor = torch.tensor(divisor, device=lists[0][0].device)
    seeds = [seed + 100_000 * number for number in range(len(lists[0]))]
    adamw_update(
        *lists, [*copies], divisor, [*decays], seeds, *(RATES | rates).values(), step, True
    )


def exact(lists, decays=(0.3, 0.0, 0.3)):
    """The weights and the two moments that follow, by the formula of arXiv 1711.05101."""
    results = []
    for (weight, gradient, first, second), decay in zip(
        zip(*lists, strict=True), decays, strict=True
    ):
        gradient = gradient.double() / 2
        first, second = (
            0.9 * first.double() + 0.1 * gradient,
            0.95 * second.double() + 0.05 * gradient**2,
        )
        change = first / (1 - 0.9**3) / ((second / (1 - 0.95**3)).sqrt() + 1e-3)
        results.append((weight.double() * (1 - 0.01 * decay) - 0.01 * change, first, second))
    return [torch.cat(each) for each in zip(*results, strict=True)]


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_the_sum_of_squares(device, kind):
    given = tensors(device, kind)
    assert error(sum_of_squares(given)[0], torch.cat(given).double().square().sum()) < 1e-5


@pytest.mark.parametrize("gradients", [torch.float32, torch.bfloat16])
def test_one_pass_updates_copies_and_clears(device, gradients):
    lists, copies = state(device, gradients=gradients), tensors(device, torch.bfloat16)
    before, expected = torch.cat(lists[0]), exact(lists)
    update(lists, copies)
    weights, cleared, *moments = map(torch.cat, lists)
    assert error(weights - before, expected[0] - before) < 2e-5
    assert max(map(error, moments, expected[1:])) < 1e-6
    assert torch.cat(copies).equal(weights.bfloat16()) and not cleared.any()


@pytest.mark.filterwarnings("error:The Triton kernel")
def test_gradients_that_fsdp_frees_need_no_clearing(device):
    lists, divisor = state(device), torch.tensor(2.0, device=device)
    before, expected = torch.cat(lists[0]), exact(lists)
    adamw_update(*lists, [], divisor, [0.3, 0.0, 0.3], [0, 1, 2], *RATES.values(), 3.0, False)
    assert error(torch.cat(lists[0]) - before, expected[0] - before) < 2e-5


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("divisor", [torch.inf, torch.nan])
def test_a_norm_that_is_not_finite_only_clears(device, divisor, kind):
    lists = state(device, kind, kind, kind)
    lists[1][0][5], before = torch.nan, [torch.cat(each) for each in lists]
    update(lists, divisor=divisor)
    after = [torch.cat(each) for each in lists]
    assert all(after[n].equal(before[n]) for n in (0, 2, 3)) and not after[1].any()


def test_bf16_state_goes_to_one_of_the_two_nearest_values(device):
    lists = state(device, *[torch.bfloat16] * 3)
    expected = exact(lists)
    update(lists)
    for actual, wanted in zip((torch.cat(lists[n]) for n in (0, 2, 3)), expected, strict=True):
        spacing = 2 ** (wanted.abs().log2().floor() - 7)
        misses = (actual.double() - wanted) / spacing
        assert misses.abs().max() < 1.01 and (misses.abs() > 0.5).float().mean() > 0.15
        assert (misses * wanted.sign()).mean().abs() < 0.015  # 0.004 is one standard error


@pytest.mark.slow
def test_updates_far_below_a_bf16_step_add_up_and_repeat_with_their_seed(device):
    def trained(seed):
        lists = [[torch.ones(4096, dtype=torch.bfloat16, device=device)] for _ in range(4)]
        for step in range(25):
            lists[1][0].fill_(2)
            update(lists, decays=[0], seed=seed + 4096 * step, step=1e4, lr=2e-4, eps=1e-8)
        return lists[0][0].double()

    first = trained(0)  # rounded to the nearest, each would still be 1
    assert 1 - first.mean().item() == pytest.approx(25 * 2e-4, rel=0.05)
    assert first.equal(trained(0)) and not first.equal(trained(1))
