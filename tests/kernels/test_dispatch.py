"""A Triton kernel is used only once it has been seen to work."""

import pytest
import torch

from paceline.api import kernels
from paceline.kernels.glu import glu_backward, glu_forward
from tests.support.kernels import assert_close_to_float64, interpret, random

pytestmark = pytest.mark.gpu

gpu_glu = pytest.importorskip("paceline.kernels.gpu.glu")


@pytest.fixture(autouse=True)
def _first_use(monkeypatch, device):
    if device.type == "cpu":
        interpret(monkeypatch.setattr)
    for each in (glu_forward, glu_backward):
        monkeypatch.setattr(each, "_chosen", {})


def check(device, width=9):
    inputs = [random(device, torch.float32, 5, width) for _ in range(2)]
    assert_close_to_float64(kernels.swiglu, lambda gate, up: gate * gate.sigmoid() * up, *inputs)


def test_a_sound_kernel_is_checked_once_for_each_width_and_then_used(device, monkeypatch):
    calls, launch = [], gpu_glu.glu_forward
    monkeypatch.setattr(
        gpu_glu, "glu_forward", lambda *x: calls.append(x[0].shape[1]) or launch(*x)
    )
    torch.manual_seed(0)
    state = torch.get_rng_state()
    kernels.swiglu(*torch.ones(2, 3, 9, device=device))
    assert torch.get_rng_state().equal(state)
    check(device), check(device, 10)
    assert calls == [9, 9, 9, 10, 10]


def test_a_low_temperature_does_not_fail_a_sound_kernel(device):
    logits, targets = random(device, torch.float32, 2, 11), torch.tensor([1, 2], device=device)
    kernels.cross_entropy(logits, targets, temperature=0.01).backward()
    assert logits.grad.isfinite().all()


def test_one_that_disagrees_is_replaced_even_if_its_first_input_hides_that(device, monkeypatch):
    launch = gpu_glu.glu_backward
    monkeypatch.setattr(gpu_glu, "glu_backward", lambda *x: [1.001 * y for y in launch(*x)])
    zeros = torch.zeros(5, 9, device=device, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="glu_backward disagrees with its reference"):
        kernels.swiglu(zeros, zeros).sum().backward()
    check(device)


def test_one_that_does_not_build_is_replaced(device, monkeypatch):
    monkeypatch.setattr(gpu_glu, "_BLOCK", 1000)  # which is no power of two
    with pytest.warns(RuntimeWarning, match="glu_(forward|backward) does not build"):
        check(device)


def test_one_that_fails_to_build_only_for_later_sizes_is_replaced_with_one_notice(
    device, monkeypatch
):
    check(device)
    monkeypatch.setattr(gpu_glu, "_BLOCK", 1000)
    with pytest.warns(RuntimeWarning, match="does not build") as notices:
        check(device), check(device, 10)
    assert len(notices) == 2  # the forward kernel's and the backward's
