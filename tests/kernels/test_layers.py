"""The public kernels between a block's matmuls, against float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from paceline.api import UserError, kernels
from paceline.kernels import norm
from paceline.kernels.glu import glu
from paceline.spec.model.feed_forward import Activation
from tests.support.kernels import assert_close_to_float64, random

pytestmark = pytest.mark.gpu

cases = pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((7, 63), "strided"),
        ((2, 70, 65), "rows apart"),
        ((3, 4100), "dense"),
        ((0, 64), "dense"),
    ],
    ids=str,
)


def plain_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight


@cases
def test_rms_norm(device, dtype, shape, layout):
    x, weight = (random(device, dtype, *each, layout=layout) for each in (shape, shape[-1:]))
    fused = partial(kernels.rms_norm, eps=0.1)
    assert_close_to_float64(fused, plain_norm, x, weight, expanded=layout == "strided")


def test_rms_norm_with_weights_around_zero(device, dtype):
    assert_close_to_float64(
        lambda x, weight: norm.rms_norm(x, weight, 0.1, offset=1.0),
        lambda x, weight: plain_norm(x, 1 + weight),
        *(random(device, dtype, *shape) for shape in ((7, 63), (63,))),
    )


def test_the_clamped_activation_of_gpt_oss(device, dtype):
    def plain(gate, up):
        gate, up = gate.clamp(max=1.3), up.clamp(-1.3, 1.3)
        return gate * (1.702 * gate).sigmoid() * (up + 1)

    fused = partial(glu, activation=Activation(limit=1.3, alpha=1.702))
    assert_close_to_float64(fused, plain, *(random(device, dtype, 7, 63) for _ in range(2)))


@cases
def test_rms_norm_after_the_residual_add(device, dtype, shape, layout):
    inputs = [random(device, dtype, *each, layout=layout) for each in (shape, shape, shape[-1:])]
    assert_close_to_float64(
        partial(kernels.add_rms_norm, eps=0.1),
        lambda x, residual, weight: (plain_norm(x + residual, weight), x + residual),
        *inputs,
        expanded=layout == "strided",
    )


@pytest.mark.parametrize("trains", [True, False])
def test_rms_norm_of_some_heads_of_a_merged_projection(device, dtype, trains):
    weight = random(device, dtype, 14).requires_grad_(trains)
    assert_close_to_float64(
        lambda x, given=weight: norm.rms_norm(x[:, 2:5], given, 0.1),
        lambda x, given=weight: plain_norm(x[:, 2:5], given),
        random(device, dtype, 9, 7, 14),
        *[weight] * trains,
    )


@pytest.mark.parametrize(
    ("lengths", "heads", "pairs", "layout"),
    [([5, 3], 3, 7, "strided"), ([2, 1], 35, 33, "rows apart"), ([0], 2, 8, "dense")],
    ids=str,
)
def test_rope_over_packed_positions(device, dtype, lengths, heads, pairs, layout):
    positions = torch.cat([torch.arange(length) for length in lengths])
    angles = torch.outer(positions, torch.linspace(0.1, 2, pairs)).to(device)

    def plain(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles[:, None].double())
        return torch.cat([turned.real, turned.imag], -1)

    assert_close_to_float64(
        lambda q, k: kernels.rope(q, k, angles.cos(), angles.sin()),
        lambda q, k: (plain(q), plain(k)),
        *(random(device, dtype, len(positions), n, 2 * pairs, layout=layout) for n in (heads, 1)),
        expanded=layout == "strided",
    )


@cases
@pytest.mark.parametrize(
    ("fused", "activation"),
    [(kernels.swiglu, F.silu), (kernels.geglu, partial(F.gelu, approximate="tanh"))],
    ids=["swiglu", "geglu"],
)
def test_gated_activations(device, dtype, shape, layout, fused, activation):
    inputs = [random(device, dtype, *shape, layout=layout, scale=scale) for scale in (3, 1)]
    assert_close_to_float64(
        fused, lambda gate, up: activation(gate) * up, *inputs, expanded=layout == "strided"
    )


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: kernels.rms_norm(x, x[0, 0, :3]), r"weight must have shape \[4\]"),
        (lambda x: kernels.add_rms_norm(x, x[:1], x[0, 0]), "residual must have shape"),
        (lambda x: kernels.rope(x, x, x[:, 0], x[:, 0]), r"cos must have shape \[2, 2\]"),
        (lambda x: kernels.rope(x[0], x[0], x, x), "heads"),
        (lambda x: kernels.swiglu(x, x[..., :2]), "up must have shape"),
        (lambda x: kernels.geglu(x.long(), x.long()), "floats"),
    ],
)
def test_tensors_that_do_not_match_are_refused(device, call, named):
    with pytest.raises(UserError, match=named):
        call(torch.ones(2, 3, 4, device=device))
