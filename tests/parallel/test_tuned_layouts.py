"""The ways to fit more on a device, on two ranks. With --gpu, they share it and talk over gloo."""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from paceline.api import kernels
from paceline.model.tuning import Tuning
from paceline.parallel import float8_gather
from paceline.runtime.backend import backend_of
from paceline.runtime.world import World
from paceline.spec.settings.sections import LoraSettings
from tests.support import oracle
from tests.support.examples import unequal_documents
from tests.support.kernels import interpret
from tests.support.ranks import on_ranks
from tests.support.training import Rank, Setup
from tests.support.tuning import LEVELS, MODELS, rounded

pytestmark = pytest.mark.gpu

EXAMPLES = unequal_documents()
MIXED = {"tuning": Tuning(["none", *LEVELS])}
PACKED = {"lora": LoraSettings(rank=3, base_bits=4)}
ZERO_BUBBLE = {"layout": "pp=2", "schedule": "zero_bubble"}
CASES = {
    "recomputed, fsdp": ("dense", {"layout": "fsdp=2"}, MIXED),
    "recomputed, tp": ("dense", {"layout": "tp=2"}, MIXED),
    "recomputed, tp without sp": ("dense", {"layout": "tp=2", "sequence_parallel": False}, MIXED),
    "recomputed, cp": ("windowed", {"layout": "cp=2"}, MIXED),
    "recomputed, zero bubble": ("dense", ZERO_BUBBLE, MIXED),
    "recomputed, experts": ("experts", {"layout": "fsdp=2"}, MIXED),
    "recomputed, ep": ("experts", {"layout": "tp=2,ep=2"}, MIXED),
    "packed, fsdp": ("experts", {"layout": "fsdp=2"}, MIXED | PACKED),
    "packed, tp": ("dense", {"layout": "tp=2"}, PACKED),
    "triton, fsdp": ("dense", {"layout": "fsdp=2"}, {}),
    "triton, tp": ("dense", {"layout": "tp=2"}, {}),
    "triton, zero bubble": ("dense", ZERO_BUBBLE, MIXED),
}


def examples_for(name):
    return EXAMPLES[1::2][:3] if "triton" in name else EXAMPLES  # the interpreter is slow


def all_gradients(world, setups):
    results = {}
    for name, setup in setups.items():
        if "triton" in name and world.device.type == "cpu":
            interpret(setattr)
        results[name] = Rank(world, setup).gradients(examples_for(name))
    return results


@pytest.fixture(scope="module")
def outcomes(tiny):
    @functools.cache
    def on(device):
        setups = {
            name: Setup(tiny(MODELS[model][0], **MODELS[model][1]), parallel=parallel, **options)
            for name, (model, parallel, options) in CASES.items()
            if device.type == "cpu" or "pp" not in parallel["layout"]
        }
        return setups, on_ranks(2, all_gradients, setups, device=device)[0]

    return on


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_equals_one_plain_process(outcomes, device, name):
    pytest.importorskip("triton")
    setups, results = outcomes(device)
    if name not in setups:
        pytest.skip("gloo cannot send a GPU's tensors from stage to stage")
    plain = dataclasses.replace(setups[name], parallel={}, tuning=Tuning())
    *totals, expected = Rank(World(torch.device("cpu")), plain).gradients(examples_for(name))
    assert list(results[name][:2]) == pytest.approx(totals, rel=1e-5)
    oracle.assert_equal(results[name][2], expected)


def float8_gradients(world, setup):
    """With the bytes that this rank sent for each block's weights."""
    sent, gather = [], float8_gather.plain_all_gather
    float8_gather.plain_all_gather = lambda x, group: sent.append(x.nbytes) or gather(x, group)
    return Rank(world, setup).gradients(EXAMPLES[:1])[2], sent


@pytest.mark.slow
@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_weights_gathered_as_float8_are_rounded_by_row_and_the_rest_is_exact(tiny, device, scaling):
    if not backend_of(device).capabilities.float8_types:
        pytest.skip("this GPU has no float8")
    folder = tiny("qwen3", attention_bias=True, hidden_size=256, intermediate_size=256, head_dim=64)
    setup = Setup(folder, dtype=torch.bfloat16, tuning=Tuning(float8=scaling))
    (gradients, sent), _ = on_ranks(2, float8_gradients, setup, device=device)
    alone = Rank(World(device), setup)
    for shard, values in alone.model.weights():
        if shard.name.endswith("_proj.weight"):
            values.copy_(
                rounded(
                    values.bfloat16(), backend_of(device).capabilities.float8_types[0], by_row=True
                )
            )
    oracle.assert_equal(gradients, alone.gradients(EXAMPLES[:1])[2], 4e-3)
    block = sum(values.numel() for shard, values in alone.model.weights() if ".0." in shard.name)
    assert len(sent) >= 4 and 0.5 < max(sent) / block < 0.52  # a byte for each in its half


def sharded_loss(world, hidden, weight, targets, reduction):
    hidden, rows = hidden.to(world.device), weight.split([200, 57])[world.rank].to(world.device)
    layer = hidden.requires_grad_(), rows.requires_grad_()
    options = {"reduction": reduction, "z_loss": 0.1, "group": dist.group.WORLD}
    loss = kernels.linear_cross_entropy(*layer, targets.to(world.device), **options).sum()
    return [each.detach().cpu() for each in (loss, *torch.autograd.grad(loss, layer))]


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_vocabulary_in_uneven_shards_gives_the_whole_loss(device, reduction):
    torch.manual_seed(0)
    layer, targets = (torch.randn(4, 9), torch.randn(257, 9)), torch.tensor([199, -100, 200, 256])
    ranks = on_ranks(2, sharded_loss, *layer, targets, reduction, device=device)
    wide = [each.double().requires_grad_() for each in layer]
    logits = F.linear(*wide)
    loss = F.cross_entropy(logits, targets, reduction="sum")
    loss = loss + 0.1 * logits[targets >= 0].logsumexp(1).square().sum()
    hidden_grad, weight_grad = torch.autograd.grad(loss, wide)
    for actual, rows in zip(ranks, weight_grad.split([200, 57]), strict=True):
        assert max(map(oracle.error, actual, (loss, hidden_grad, rows))) < 1e-5
