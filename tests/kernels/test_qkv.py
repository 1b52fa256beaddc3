"""The norms of Q and K with RoPE, against float64."""

import pytest
import torch

from paceline.kernels.qkv import split_qkv
from paceline.kernels.rope import Rotation
from tests.support.kernels import assert_close_to_float64, random

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("norms", ["none", "trained", "frozen"])
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "pairs", "rotary"), [(5, 3, 1, 7, 5), (2, 18, 9, 33, 33)]
)
def test_both_passes(device, dtype, tokens, heads, kv_heads, pairs, rotary, norms):
    angles = torch.rand(tokens, rotary, device=device) * 6
    weights = [random(device, dtype, 2 * pairs).requires_grad_(norms == "trained") for _ in "qk"]

    def fused(qkv, q_weight=weights[0], k_weight=weights[1]):
        given = () if norms == "none" else (q_weight, k_weight, 0.1)
        return split_qkv(qkv, kv_heads, Rotation(angles.cos(), angles.sin()), *given)

    def rotated(x, weight):
        x = x if norms == "none" else x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight
        first, second, rest = x.split([rotary, rotary, 2 * (pairs - rotary)], -1)
        turned = torch.complex(first, second) * torch.exp(1j * angles[:, None].double())
        return torch.cat([turned.real, turned.imag, rest], -1)

    def plain(qkv, q_weight=weights[0], k_weight=weights[1]):
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
        return rotated(q, q_weight), rotated(k, k_weight), v

    qkv = random(device, dtype, tokens, heads + 2 * kv_heads, 2 * pairs, layout="rows apart")
    assert_close_to_float64(fused, plain, qkv, *weights * (norms == "trained"))
