"""The ways to fit more on a device, in one process. With --gpu, they run there."""

import pytest
import torch

from paceline import api
from paceline.model.tuning import Tuning
from paceline.planner.cost.memory import saved_activations
from paceline.planner.cost.recomputation import block_levels, share_of
from paceline.planner.workload import Examples, RankWork, paceline_workload
from paceline.runtime.backend import backend_of
from paceline.runtime.world import World
from paceline.spec.settings.sections import LoraSettings
from paceline.train import optimizer
from tests.support import oracle
from tests.support.examples import document, unequal_documents
from tests.support.kernels import interpret
from tests.support.training import Rank, Setup
from tests.support.tuning import LEVELS, MODELS, kept_bytes, quantized_oracle, whole_error

pytestmark = pytest.mark.gpu

EXAMPLES = unequal_documents()


@pytest.fixture
def rank_for(tiny, device):
    def rank(model, **options):
        family, config = MODELS[model]
        return Rank(World(device), Setup(tiny(family, **config), **options))

    return rank


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_every_recomputation_gives_the_gradients_of_transformers(rank_for, device, model, dtype):
    plain = rank_for(model, dtype=dtype)
    loss, expected = oracle.gradients(oracle.load(plain.setup.folder), EXAMPLES)
    first = plain.gradients(EXAMPLES)
    # In bf16 a token may go to another expert.
    tolerance = 1e-5 if dtype == torch.float32 else 0.25 if model == "experts" else 0.04
    assert first[0] == pytest.approx(loss, rel=tolerance / 5)
    assert whole_error(first[2], expected) < tolerance
    for level in LEVELS:
        again = rank_for(model, dtype=dtype, tuning=Tuning([level] * 4)).gradients(EXAMPLES)
        assert again[0] == first[0]
        oracle.assert_equal(again[2], first[2], 0 if device.type == "cpu" else 1e-5)


@pytest.mark.slow
def test_the_triton_kernels_give_the_gradients_of_transformers(rank_for, device, monkeypatch):
    if device.type == "cpu":
        pytest.importorskip("triton")
        interpret(monkeypatch.setattr)
    rank = rank_for("dense", tuning=Tuning(["none", *LEVELS]))
    expected = oracle.gradients(oracle.load(rank.setup.folder), EXAMPLES[1:4])[1]
    oracle.assert_equal(rank.gradients(EXAMPLES[1:4])[2], expected)


@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_float8_is_close_and_says_what_it_lost(rank_for, device, scaling):
    if not backend_of(device).capabilities.float8_types:
        pytest.skip("this GPU has no float8")
    plain, again = (
        rank_for("windowed", dtype=torch.bfloat16, tuning=Tuning(levels, float8=scaling))
        for levels in ((), ["none", *LEVELS])
    )
    expected = oracle.gradients(oracle.load(plain.setup.folder), EXAMPLES)[1]
    gradients = plain.gradients(EXAMPLES)[2]
    assert 0.05 < whole_error(gradients, expected) < 0.3
    oracle.assert_equal(again.gradients(EXAMPLES)[2], gradients)
    metrics = plain.step(EXAMPLES).metrics
    assert 0 < metrics["fp8_underflow"] < 0.01 and metrics["fp8_overflow"] == 0

    next(values for shard, values in plain.model.weights() if "q_proj" in shard.name)[0, 0] = (
        torch.inf
    )
    failed = plain.step(EXAMPLES)
    assert failed.skipped and failed.metrics["fp8_overflow"] > 0


@pytest.mark.parametrize(("model", "bits"), [("dense", 4), ("windowed", 8), ("experts", 4)])
def test_adapters_on_packed_weights_equal_peft_on_the_rounded_ones(rank_for, model, bits, tmp_path):
    rank = rank_for(model, lora=LoraSettings(rank=3, base_bits=bits))
    loss, expected = oracle.gradients(quantized_oracle(rank, tmp_path), EXAMPLES)
    actual = rank.gradients(EXAMPLES)
    assert actual[0] == pytest.approx(loss, rel=1e-5)
    oracle.assert_equal(actual[2], expected)


def test_offloaded_moments_give_the_same_bits(rank_for, monkeypatch):
    monkeypatch.setattr(optimizer, "_OFFLOADED_AT_ONCE", 4096)
    plain, offloaded = rank_for("dense"), rank_for("dense", offload=True)
    for rank in (plain, offloaded):
        for seed in range(3):
            rank.step(unequal_documents(seed))
    assert all(each.is_cpu for pair in offloaded.optimizer.moments.values() for each in pair)
    assert all(
        a.cpu().equal(b.cpu()) for a, b in zip(plain.state(), offloaded.state(), strict=True)
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("recompute", [0.1, "selective", 0.7, "full"])
def test_a_share_of_the_activations_is_freed_as_the_planner_counts(rank_for, model, recompute):
    examples, plain = [document(256)], rank_for(model, dtype=torch.bfloat16)
    settings = api.load_settings(None, {"training.precision": "bf16"})
    workload = paceline_workload(settings, plain.source.spec, Examples.uniform(1, 256))
    cuts = [RankWork(256, recompute=each) for each in ("none", recompute)]
    levels = block_levels(workload, cuts[1], [range(4)])
    again = rank_for(model, dtype=torch.bfloat16, tuning=Tuning(levels))
    whole, kept = (kept_bytes(each, examples) for each in (plain, again))
    planned = saved_activations(workload, cuts[0]) - saved_activations(workload, cuts[1])
    assert whole - kept == pytest.approx(planned, rel=0.05)
    last_norm = 2 * 256 * 64 * 2  # its input and its result
    assert (whole - kept) / (whole - last_norm) >= min(share_of(recompute), 0.88)
