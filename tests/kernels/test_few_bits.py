"""Float8 matmuls, and packed weights."""

import pytest
import torch

from paceline.kernels.float8 import Float8, Operand, to_float8, widened
from paceline.kernels.gradients import GradientSink
from paceline.kernels.linear import linear
from paceline.kernels.quantization import LEVELS, Quantization
from paceline.runtime.backend import backend_of
from tests.support.kernels import TOLERANCES, random
from tests.support.oracle import error
from tests.support.tuning import nearest_levels, rounded

pytestmark = pytest.mark.gpu


@pytest.fixture
def types(device):
    if not backend_of(device).capabilities.float8_types:
        pytest.skip("this GPU has no float8")
    return backend_of(device).capabilities.float8_types


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("kind", [0, 1], ids=["e4m3", "e5m2"])
def test_each_value_goes_to_the_nearest_float8(device, dtype, types, kind, by_row):
    x = random(device, dtype, 70, 135, layout="rows apart").detach()
    x *= torch.logspace(-2, 2, 70, device=device)[:, None]
    *parts, tally = to_float8(x, types[kind], by_row, True, True)
    lost = 0
    for given, operand in ((x, Operand(*parts[:2])), (x.T, Operand(*parts[2:]))):
        padded, expected = widened(operand).cpu(), rounded(given, types[kind], by_row)
        actual, given = padded[: len(given), : given.shape[1]], given.double().cpu()
        assert actual.double().equal(expected)
        assert padded.count_nonzero() == actual.count_nonzero() and padded.numel() == 80 * 144
        lost += ((actual == 0) & (given != 0)).sum().item()
    assert tally.tolist() == [2 * x.numel(), lost, 0]


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_is_counted_and_spreads(device, dtype, types, bad):
    x = torch.ones(3, 20, dtype=dtype, device=device)
    x[0, 0], x[1, 0], x[1, 1], x[2] = bad, 6e4, 1e-3, 0
    *operand, tally = to_float8(x, types[0], True, True, False)
    assert widened(Operand(*operand))[:3].isfinite().all(1).tolist() == [False, True, True]
    assert tally.tolist() == [60, 1, 1]


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("sink", [None, GradientSink()], ids=["autograd", "sink"])
def test_all_three_matmuls_are_of_rounded_operands(device, types, by_row, sink):
    torch.manual_seed(0)
    x, grad = (random(device, torch.bfloat16, 37, width) for width in (65, 50))
    weight = random(device, torch.bfloat16, 50, 65).detach().float().requires_grad_()
    y = linear(x, weight, sink=sink, float8=Float8.on(device, by_row))
    y.backward(grad)
    of_gradient = types[not by_row]
    for actual, a, a_type, b in [
        (y, x, types[0], weight),
        (x.grad, grad, of_gradient, weight.T),
        (weight.grad, grad.T, of_gradient, x.T),
    ]:
        expected = rounded(a, a_type, by_row) @ rounded(b, types[0], by_row).T
        assert (
            error(actual.cpu(), expected) < 4e-3
            and 0.02 < error(actual, a.double() @ b.double().T) < 0.08
        )


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("first", "width"), [(0, 2200), (70, 63), (2112, 88)])
def test_any_columns_unpack_to_the_nearest_levels_of_the_whole(device, dtype, bits, first, width):
    whole, quantization = torch.randn(5, 2200, device=device), Quantization(bits, first, width)
    whole[3] = 0
    packed = whole.new_empty(5, quantization.row_bytes // dtype.itemsize, dtype=dtype)
    quantization.quantize(whole[:, quantization.columns.start : quantization.columns.stop], packed)

    expected = nearest_levels(whole, bits)[:, first : first + width]
    assert error(quantization.dequantize(packed, dtype), expected) < TOLERANCES[dtype]
    assert error(expected, whole[:, first : first + width]) < {4: 0.11, 8: 0.01}[bits]


def test_the_four_bit_levels_are_those_of_the_qlora_paper():
    """Its appendix E gives them to more places."""
    below = [-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911]
    above = [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0]
    assert LEVELS[4] == pytest.approx([*below, 0, *above], abs=1e-4)
