"""The stand-in refuses what a GPU would refuse or wait for, and counts what it would do."""

import numpy as np
import pytest
import torch

from paceline.kernels.attention import PackedAttention
from paceline.kernels.flash_attention import FlashAttention
from paceline.rehearsal.stand_in import rehearsing
from paceline.rehearsal.tracing import Refused
from paceline.runtime import compat
from paceline.runtime.backend import backend_of
from tests.support.rehearsal import H100


@pytest.fixture
def gpu():
    with rehearsing(H100) as backend:
        yield backend


def float8_product(x):
    a, scale = x.to(torch.float8_e4m3fn), x.new_ones(1, 1)
    return compat.scaled_matmul(a, a.T, scale, scale, torch.bfloat16, is_fast=False)


def flash_in_fp32(x):
    return PackedAttention([8], x.device, kernels=FlashAttention(2))(*[x[:, None]] * 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: x + torch.ones(8, 16), "mixes tensors"),
        (lambda x: x[torch.tensor([1, 2])], "mixes tensors"),
        (lambda x: x.sum().item(), "reads a value"),
        (lambda x: bool(x.any()), "reads a value"),
        (lambda x: x[0].tolist(), "reads a value"),
        (lambda x: x[x > 0], "depends on values"),
        (lambda x: x.nonzero(), "depends on values"),
        (lambda x: x[0].repeat_interleave(x[0].long()), "depends on values"),
        (lambda x: x[[1, 2]], "takes a list"),
        (lambda x: x.__setitem__([1, 2], 0), "takes a list"),
        (lambda x: x * x.new_tensor([2.0]), "takes a list"),
        (lambda x: x.cpu(), "would wait"),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), "would wait"),
        (float8_product, "16 divides"),
        (flash_in_fp32, "16-bit heads"),
    ],
)
def test_what_is_refused(gpu, call, cause):
    with pytest.raises(Refused, match=cause):
        call(torch.zeros(8, 16, device=gpu.device))


def test_a_backward_pass_is_watched_too(gpu):
    x = torch.zeros(8, device=gpu.device, requires_grad=True)
    x.register_hook(lambda grad: grad[[0]])
    with pytest.raises(Refused, match="takes a list"):
        x.sum().backward()


def test_a_graph_holds_no_wait_and_no_copy_from_the_host(gpu):
    x = torch.zeros(8, device=gpu.device)
    for inside in (lambda: gpu.download(x), lambda: gpu.upload(np.zeros(2))):
        with pytest.raises(Refused, match="cannot be captured"):
            gpu.graph_pool().capture(inside)


def test_the_hosts_tensors_stay_real_and_all_ends_with_the_rehearsal():
    with rehearsing(H100):
        assert (torch.arange(4) * 2).tolist() == [0, 2, 4, 6]
    assert not backend_of(torch.device("meta")).has_triton and not hasattr(torch, "meta")


def test_flops_bytes_waits_and_memory_are_counted(gpu):
    a, b = (
        torch.empty(shape, dtype=torch.bfloat16, device=gpu.device)
        for shape in ((100, 256), (256, 128))
    )
    product = a @ b
    product.view(-1).mul_(2)
    a[:64] @ b
    gpu.download(product), gpu.synchronize()
    large, scaled, thin, _ = (each.work for each in gpu.tracer.launches)
    assert (large.part, large.flops, large.bytes) == (
        "matmul",
        2 * 100 * 256 * 128,
        a.nbytes + b.nbytes + 25600,
    )
    assert (scaled.part, scaled.bytes, thin.part, gpu.syncs) == ("other", 2 * 25600, "other", 1)
    held = a.nbytes + b.nbytes + product.nbytes
    assert (gpu.memory_in_use()[0], gpu.peak_memory_bytes()) == (held, held + 64 * 128 * 2)


def test_attention_counts_the_pairs_that_see_each_other(gpu):
    q = torch.empty(14, 2, 8, dtype=torch.bfloat16, device=gpu.device)
    PackedAttention([5, 3, 6], gpu.device, {1: 0}, FlashAttention(2))(q, q, q, window=7)
    pairs = (1 + 2 + 3 + 4 + 5) + (6 + 7 + 7) + (1 + 2 + 3 + 4 + 5 + 6)
    assert gpu.tracer.launches[-1].work.flops == 4 * 2 * 8 * pairs
