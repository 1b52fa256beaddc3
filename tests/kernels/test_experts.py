"""Routing and the grouped matmuls, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.kernels.float8 import Float8, float8_types
from paceline.kernels.grouped import grouped_linear
from paceline.kernels.routing import permute, route, unpermute
from paceline.runtime.backend import backend_of
from tests.support.kernels import assert_close_to_float64, random
from tests.support.oracle import error
from tests.support.tuning import rounded

pytestmark = pytest.mark.gpu


@given(
    st.lists(st.lists(st.integers(0, 4), min_size=2, max_size=2), max_size=40),
    st.sampled_from([1, 16]),
)
def test_each_choice_has_a_row_of_its_own_among_its_experts(choices, multiple):
    chosen = torch.tensor(choices, dtype=torch.int64).view(-1, 2)
    places, counts, rows = route(chosen, 5, multiple)
    owners = torch.arange(5).repeat_interleave(counts)
    assert len(owners) == rows and owners[places].equal(chosen)
    assert all((places[chosen == expert].diff() == 1).all() for expert in range(5))
    assert multiple == 1 or ((counts % multiple == 0) & (counts > 0)).all()


@pytest.mark.parametrize("multiple", [1, 16])
@pytest.mark.parametrize("width", [13, 2100])
def test_tokens_go_to_their_experts_and_come_back_weighted(device, dtype, width, multiple):
    chosen = torch.tensor([[2, 0], [0, 3], [2, 3], [3, 0], [0, 2]], device=device)
    routes, factors = route(chosen, 4, multiple), torch.arange(1, 5, device=device) / 4

    def fused(x, shares):
        buffer = permute(x, routes)
        assert buffer.count_nonzero() == 2 * x.count_nonzero()
        results = buffer * factors.to(dtype).repeat_interleave(routes.counts)[:, None]
        return unpermute(results, routes, shares), unpermute(results, routes)

    def plain(x, shares):
        return tuple(x * (factors[chosen] * each).sum(1, keepdim=True) for each in (shares, 1))

    assert_close_to_float64(
        fused, plain, random(device, dtype, 5, width), random(device, torch.float32, 5, 2)
    )


@pytest.mark.parametrize(("inputs", "outputs"), [(72, 136), (21, 10)])
def test_each_expert_multiplies_its_own_rows(device, dtype, inputs, outputs):
    counts = [3, 0, 140, 18]
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)

    def plain(x, weight):
        return torch.cat([a @ b.T for a, b in zip(x.split(counts), weight.chunk(4), strict=True)])

    x, weight = (
        random(device, dtype, sum(counts), inputs),
        random(device, dtype, 4 * outputs, inputs),
    )
    assert_close_to_float64(lambda *given: grouped_linear(*given, ends), plain, x, weight)


@pytest.mark.parametrize(("inputs", "outputs"), [(48, 144), (21, 10)])
def test_all_three_grouped_matmuls_are_of_rounded_operands(device, dtype, inputs, outputs):
    if not backend_of(device).capabilities.float8_types or (device.type, dtype.itemsize) == (
        "cuda",
        4,
    ):
        pytest.skip("float8 needs a GPU that has it, and bf16 there")
    counts, kind = [16, 144, 32], float8_types(device)[0]
    x, grad = (random(device, dtype, sum(counts), width) for width in (inputs, outputs))
    weight = random(device, dtype, 3 * outputs, inputs)
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    y = grouped_linear(x, weight, ends, float8=Float8.on(device, by_row=False))
    y.backward(grad)

    def rows(matrix, sizes):
        return rounded(matrix, kind, by_row=True).split(sizes)

    def columns(matrix, sizes):
        return rounded(matrix.T, kind, by_row=True).T.split(sizes)

    for actual, expected in [
        (y, map(torch.nn.functional.linear, rows(x, counts), rows(weight, outputs))),
        (x.grad, map(torch.mm, rows(grad, counts), columns(weight, outputs))),
        (weight.grad, map(lambda a, b: a.T @ b, columns(grad, counts), columns(x, counts))),
    ]:
        assert error(actual, torch.cat([*expected])) < 4e-3
