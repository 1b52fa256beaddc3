import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.adamw import sum_of_squares
from paceline.kernels.attention import PackedAttention, portable_attention
from paceline.kernels.flash_attention import choose_attention
from paceline.kernels.gradients import GradientSink
from paceline.kernels.linear import Adapters, linear
from paceline.kernels.matmul import add_matmul, matmul
from paceline.runtime import cpu
from paceline.spec.model.feed_forward import SWIGLU
from tests.support.kernels import assert_close_to_float64, random
from tests.support.oracle import error


def assert_same_function(fused, plain, *shapes):
    """Against float64 autograd, on strided inputs. A second backward must find nothing changed."""
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, 2)[..., 0].requires_grad_() for shape in shapes]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    actual, expected = fused(*inputs), plain(*wide)
    upstream = torch.randn(actual.shape[1:]).expand_as(actual)
    assert error(actual, expected) < 1e-5
    expected_gradients = torch.autograd.grad(expected, wide, upstream.double())
    for _ in range(2):
        gradients = torch.autograd.grad(actual, inputs, upstream, retain_graph=True)
        assert max(map(error, gradients, expected_gradients)) < 1e-5
    assert all(each.equal(copy.float()) for each, copy in zip(inputs, wide, strict=True))


@pytest.mark.parametrize("gated", [False, True])
def test_linear_with_adapters_on_some_outputs(gated):
    def fused(x, weight, bias, a, b):
        adapters = Adapters(a, b, [slice(0, 5), slice(8, 12)], scale=1.5)
        return linear(x, weight, bias, adapters, activation=SWIGLU if gated else None)

    def plain(x, weight, bias, a, b):
        x = F.silu(x[:, :63]) * x[:, 63:] if gated else x
        change = torch.cat([b[:5] @ a[:2], torch.zeros(3, 63), b[5:] @ a[2:]])
        return F.linear(x, weight + 1.5 * change, bias)

    assert_same_function(fused, plain, (7, 126 if gated else 63), (12, 63), (12,), (4, 63), (9, 2))


def test_a_sink_sums_bf16_products_in_the_fp32_gradient():
    x, weight = torch.ones(1, 4, dtype=torch.bfloat16), torch.ones(3, 4, requires_grad=True)
    for _ in range(300):  # a bf16 sum of ones stops at 256
        linear(x, weight, sink=GradientSink()).sum().backward()
    assert weight.grad.unique().tolist() == [300]


def plain_attention(q, k, v, lengths, window, sinks=None):
    place = torch.arange(len(q), device=q.device)
    owner = torch.repeat_interleave(torch.tensor(lengths)).to(q.device)
    behind = place[:, None] - place
    visible = (owner[:, None] == owner) & (behind >= 0) & (behind < (window or len(q)))
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_packed_attention(window, portable, has_sinks):
    lengths = [5, 3, 3, 8, 1]
    attend = PackedAttention(lengths, torch.device("cpu"))
    if portable:
        runs = [(1, 5, 5), (2, 3, 3), (1, 8, 8), (1, 1, 1)]
        attend = lambda q, k, v, *rest: portable_attention(q, k, v, runs, *rest)  # noqa: E731
    assert_same_function(
        lambda q, k, v, *sinks: attend(q, k, v, window, *sinks),
        lambda q, k, v, *sinks: plain_attention(q, k, v, lengths, window, *sinks),
        *[(20, heads, 8) for heads in (4, 2, 2)],
        *[(4,)] * has_sinks,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("lengths", [[5, 3, 3, 80, 1], [512, 512]], ids=["uneven", "a batch"])
def test_the_devices_attention_sees_the_same_tokens(device, lengths, window, dtype):
    attend = PackedAttention(lengths, device, kernels=choose_attention(device, dtype, (4, 2, 16)))
    inputs = [random(device, dtype, sum(lengths), heads, 16) for heads in (4, 2, 2)]
    assert_close_to_float64(
        lambda *qkv: attend(*qkv, window),
        lambda *qkv: plain_attention(*qkv, lengths, window),
        *inputs,
    )


@pytest.mark.parametrize("onednn", [False, True])
def test_either_matmul_routine_takes_any_strides(monkeypatch, onednn):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(cpu, "prefers_onednn", lambda _: onednn)
    for a in (torch.randn(9000, 70), torch.randn(70, 9000).T):
        for b in (torch.randn(70, 300), torch.randn(300, 70).T, torch.randn(70, 400)[:, :300]):
            exact = a.double() @ b.double()
            assert error(matmul(a, b), exact) < 1e-6
            assert error(add_matmul(torch.ones(9000, 300), a, b), exact + 1) < 1e-6


@pytest.mark.parametrize("rows", [1, 5, 48])
def test_a_few_rows_by_a_large_weight(monkeypatch, rows):
    monkeypatch.setattr(cpu, "thin_rows", lambda: range(1, 49))
    a, b = torch.randn(rows, 300), torch.randn(402, 300).T
    assert error(matmul(a, b), a.double() @ b.double()) < 1e-6


def test_the_sum_of_many_squares_is_accurate():
    tensors = [torch.rand(20000, 1000), torch.rand(7)]
    exact = sum(each.double().square().sum() for each in tensors)
    assert error(sum_of_squares(tensors)[0], exact) < 1e-6
