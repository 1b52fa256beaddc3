"""Gated DeltaNet's kernels, against its definition a token at a time in float64."""

import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.cached_recurrence import CachedRecurrence, StateSpan
from paceline.kernels.conv import causal_conv
from paceline.kernels.gated_delta import gated_delta_rule
from paceline.kernels.recurrence import PackedRecurrence
from tests.support.kernels import TOLERANCES, assert_close_to_float64, random
from tests.support.oracle import error

HEADS, V_HEADS, WIDTH, V_WIDTH = 2, 4, 16, 32
SIZES, CHANNELS = [HEADS, WIDTH, V_WIDTH], 2 * HEADS * WIDTH + V_HEADS * V_WIDTH


def plain_conv(x, weight):
    padded = F.pad(x.T, (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], groups=len(weight))).T


def plain_rule(qkv, decay, beta):
    q, k, v = qkv.tensor_split([HEADS * WIDTH, 2 * HEADS * WIDTH], 1)
    q, k = (x.view(-1, HEADS, WIDTH).repeat_interleave(V_HEADS // HEADS, 1) for x in (q, k))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state, outputs = qkv.new_zeros(V_HEADS, WIDTH, V_WIDTH), []
    for n, value in enumerate(v.view(-1, V_HEADS, V_WIDTH)):
        state = state * (-decay[n]).exp()[:, None, None]
        update = beta[n, :, None] * (value - torch.einsum("hk,hkv->hv", k[n], state))
        state = state + k[n, :, :, None] * update[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[n], state) / WIDTH**0.5)
    return torch.stack(outputs)


def by_document(function, lengths, *tensors):
    return torch.cat([*map(function, *(each.split(lengths) for each in tensors))])


def inputs(tokens, device="cpu", dtype=torch.float32, most_decay=0.1):
    torch.manual_seed(0)
    decay, beta = torch.rand(2, tokens, V_HEADS, device=device)
    gates = (most_decay * decay).requires_grad_(), beta.to(dtype).requires_grad_()
    return random(device, dtype, tokens, CHANNELS), *gates


@pytest.fixture
def precision(device, monkeypatch):
    """On a GPU, 16 bits go to fla-core, which rounds its intermediate results too."""
    monkeypatch.setitem(TOLERANCES, torch.bfloat16, 3e-2)
    return torch.float32 if device.type == "cpu" else torch.bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize("most_decay", [0.02, 3.0])
def test_the_rule_and_its_gradients(device, precision, most_decay):
    lengths = [150, 1, 64, 7]
    assert_close_to_float64(
        lambda *given: gated_delta_rule(*given, SIZES, lengths),
        lambda *given: by_document(plain_rule, lengths, *given),
        *inputs(sum(lengths), device, precision, most_decay),
    )


@pytest.mark.gpu
def test_the_convolution_and_its_gradients(device, precision):
    lengths = [70, 1, 2, 9]
    assert_close_to_float64(
        lambda x, weight: causal_conv(x, weight, lengths),
        lambda x, weight: by_document(lambda own: plain_conv(own, weight), lengths, x),
        random(device, precision, sum(lengths), 40, layout="rows apart"),
        random(device, precision, 40, 4),
    )


def plain_layer(weight, qkv, decay, beta):
    return plain_rule(plain_conv(qkv, weight), decay, beta)


def test_two_documents_go_on_from_one_shared_prefix():
    recur = PackedRecurrence([9, 5, 7], torch.device("cpu"), {1: 0, 2: 0})

    def plain(qkv, decay, beta, weight):
        first, second = (
            plain_layer(weight, *(x[rows] for x in (qkv, decay, beta)))
            for rows in ([*range(14)], [*range(9), *range(14, 21)])
        )
        return torch.cat([first, second[9:]])

    assert_close_to_float64(
        lambda qkv, decay, beta, weight: recur(qkv, weight, decay, beta, SIZES),
        plain,
        *inputs(21),
        random("cpu", torch.float32, CHANNELS, 4),
    )


@torch.no_grad()
def test_a_sequence_goes_on_from_its_own_state_or_from_a_saved_one():
    given, weight = inputs(100), torch.randn(CHANNELS, 4)
    expected = plain_layer(weight.double(), *(each.double() for each in given))
    cache = torch.zeros(3, 3, CHANNELS), torch.zeros(3, V_HEADS, WIDTH, V_WIDTH)
    steps = [
        ([*range(80)], [StateSpan(80, 0, [(16, 1), (79, 2)])]),
        ([80, *range(16, 40), 79], [StateSpan(1, 0), StateSpan(24, 1), StateSpan(1, 2)]),
        ([81, 82, 40], [StateSpan(2, 0), StateSpan(1, 1)]),
    ]
    for rows, spans in steps:
        qkv, decay, beta = (each[rows] for each in given)
        recur = CachedRecurrence([cache], spans, torch.device("cpu"))
        assert error(recur(qkv, weight, decay, beta, SIZES), expected[rows]) < 1e-5
