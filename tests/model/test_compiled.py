"""Blocks and kernels under torch.compile."""

import dataclasses

import pytest
import torch
from torch._dynamo.utils import counters

from paceline.api import kernels
from paceline.model.tuning import Tuning
from paceline.runtime.backend import backend_of
from paceline.runtime.world import World
from paceline.spec.settings.sections import LoraSettings
from tests.support.examples import document, unequal_documents
from tests.support.kernels import assert_close_to_float64, interpret, random
from tests.support.ranks import on_ranks
from tests.support.training import Rank, Setup
from tests.support.tuning import LEVELS, MODELS, kept_bytes, whole_error

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

EXAMPLES = unequal_documents()
UNBUILT = "aot_eager_decomp_partition"


@pytest.fixture(autouse=True)
def _fresh_compiler(request, device):
    """On a CPU, building C++ takes half a minute a graph, so one test stands for that."""
    torch.compiler.reset()
    is_built = device.type != "cpu" or request.node.name.endswith("[dense]")
    with torch.compiler.set_stance(force_backend=None if is_built else UNBUILT):
        yield


@pytest.fixture
def setup_for(tiny, device):
    def setup(model, level="none", float8=None, **options):
        family, config = MODELS[model]
        dtype = torch.float32 if device.type == "cpu" and not float8 else torch.bfloat16
        return Setup(
            tiny(family, **config), dtype=dtype, tuning=Tuning([level] * 4, True, float8), **options
        )

    return setup


def eager(setup):
    return dataclasses.replace(
        setup, parallel={}, tuning=dataclasses.replace(setup.tuning, compile=False)
    )


def tolerance(setup):
    return 0.15 if setup.tuning.float8 else 1e-5 if setup.dtype == torch.float32 else 0.03


def test_the_triton_kernels_are_part_of_the_graph(device, monkeypatch):
    if device.type == "cpu":
        interpret(monkeypatch.setattr)
    angles, targets = (
        torch.rand(5, 4, device=device),
        torch.tensor([1, -100, 3, 0, 7], device=device),
    )

    def chain(x, weight):
        normed, total = kernels.add_rms_norm(x, x.flip(0), weight)
        q, k = kernels.rope(normed, kernels.rms_norm(total, weight), angles.cos(), angles.sin())
        logits = kernels.swiglu(q, kernels.geglu(k, q)).flatten(1)
        return kernels.cross_entropy(logits, targets, inplace=True)

    def with_head(x, weight):
        return chain(x, weight) + kernels.linear_cross_entropy(x[:, 0], x.flatten(0, 1), targets)

    inputs = random(device, torch.float32, 5, 3, 8), random(device, torch.float32, 8)
    with torch._functorch.config.patch(donated_buffer=False):  # which forbids a second backward
        assert_close_to_float64(torch.compile(chain, fullgraph=True), chain, *inputs)
        assert_close_to_float64(torch.compile(with_head), with_head, *inputs)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("dense", {"level": "feed_forward"}),
        ("windowed", {"level": "block", "lora": LoraSettings(rank=3, base_bits=4)}),
        ("windowed", {"level": "norms", "float8": "row"}),
        ("experts", {"level": "block"}),
    ],
    ids=["dense", "packed", "float8", "experts"],
)
def test_compiled_blocks_equal_plain_ones_at_any_length(setup_for, device, model, options):
    if "float8" in options and not backend_of(device).capabilities.float8_types:
        pytest.skip("this GPU has no float8")
    setup = setup_for(model, **options)
    compiled, plain = (Rank(World(device), each) for each in (setup, eager(setup)))
    most = 0.25 if model == "experts" and device.type == "cuda" else tolerance(setup)
    assert whole_error(compiled.gradients(EXAMPLES)[2], plain.gradients(EXAMPLES)[2]) < most
    graphs = counters["stats"]["unique_graphs"]
    result = compiled.step([document(17, 3), document(12), document(27, 20)])
    assert counters["stats"]["unique_graphs"] == graphs > 0
    assert not result.skipped and ("float8" in options) == ("fp8_underflow" in result.metrics)


@pytest.mark.parametrize(
    ("level", "lora"),
    [*((each, LoraSettings()) for each in LEVELS), ("block", LoraSettings(rank=1, base_bits=4))],
    ids=[*LEVELS, "packed"],
)
def test_recomputation_saves_as_much_when_compiled(setup_for, device, level, lora):
    setup, examples = setup_for("windowed", level, lora=lora), [document(200)]
    setup = dataclasses.replace(setup, dtype=torch.bfloat16)  # so that weights are converted
    compiled, plain, whole = (
        kept_bytes(Rank(World(device), each), examples)
        for each in (setup, eager(setup), dataclasses.replace(setup, tuning=Tuning()))
    )
    assert compiled < 1.05 * plain < 0.9 * whole


def gradients(world, setup):
    with torch.compiler.set_stance(force_backend=UNBUILT if world.device.type == "cpu" else None):
        return Rank(world, setup).gradients(EXAMPLES)[2]


@pytest.mark.parametrize(
    "parallel",
    [
        {"layout": "fsdp=2"},
        {"layout": "tp=2"},
        {"layout": "cp=2"},
        {"layout": "pp=2", "schedule": "zero_bubble"},
    ],
    ids=lambda each: each["layout"],
)
def test_compiled_blocks_in_each_layout(setup_for, device, parallel):
    if device.type != "cpu" and parallel["layout"] != "fsdp=2":
        pytest.skip("it needs NCCL, and so a GPU for each rank")
    setup = setup_for("windowed", "feed_forward", parallel=parallel, budget=80)
    actual, _ = on_ranks(2, gradients, setup, device=device)
    assert whole_error(actual, gradients(World(device), eager(setup))) < tolerance(setup)
