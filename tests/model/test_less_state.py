"""16-bit state, the weights' 16-bit copies, and very long rows. With --gpu, they run there."""

import dataclasses

import pytest
import torch

from paceline.kernels.embedding import embedding
from paceline.kernels.gradients import GradientSink
from paceline.model.tuning import Tuning
from paceline.runtime.world import World
from paceline.spec.settings.sections import LoraSettings, OptimizerSettings
from tests.support import oracle
from tests.support.examples import unequal_documents
from tests.support.ranks import on_ranks
from tests.support.training import Rank, Setup
from tests.support.tuning import LEVELS, MODELS, whole_error

pytestmark = pytest.mark.gpu

EXAMPLES = unequal_documents()
LONG = {"mlp_tile_tokens": 16, "offload_activations": True}


@pytest.fixture
def dense(tiny):
    family, config = MODELS["dense"]
    return tiny(family, **config)


def narrow(folder, *names, **options):
    types = {f"{name}_dtype": "bf16" for name in names}
    tuning = Tuning(**{name: x for name, x in types.items() if name != "moments_dtype"})
    return Setup(
        folder, dtype=torch.bfloat16, tuning=tuning, optimizer=OptimizerSettings(**types), **options
    )


def after_steps(world, setup):
    """The losses, the change of the weights, the types that the state has, and each rank's bits."""
    rank = Rank(world, setup)
    before, losses = rank.weights(), [rank.step(EXAMPLES, lr=4e-3).loss for _ in range(4)]
    batch = rank.batcher(EXAMPLES)
    rank.model.forward_backward(batch, rank.loss(batch))
    held = {
        "weights": [x for _, x in rank.model.weights(copies=True)],
        "gradients": [x for _, x in rank.model.gradients(copies=True)],
        "moments": [x for pair in rank.optimizer.moments.values() for x in pair],
    }
    in_bf16 = {name for name, each in held.items() if {x.dtype for x in each} == {torch.bfloat16}}
    bits = {(p.name, p.region): x.float().sum().item() for p, x in rank.model.weights(copies=True)}
    return losses, {name: x - before[name] for name, x in rank.weights().items()}, in_bf16, bits


def all_after_steps(world, setups):
    return [after_steps(world, each) for each in setups]


NAMES = [("moments",), ("gradients",), ("weights",), ("moments", "gradients", "weights")]


@pytest.mark.parametrize("names", NAMES, ids="+".join)
def test_each_kind_of_state_can_be_bf16_and_stays_close(dense, device, names):
    exact, actual = (after_steps(World(device), narrow(dense, *each)) for each in ((), names))
    assert actual[2] == {*names} and not exact[2]
    assert actual[0] == pytest.approx(exact[0], rel=3e-3) and actual[0][-1] < 0.8 * actual[0][0]
    assert 0 < whole_error(actual[1], exact[1]) < 0.12


@pytest.mark.slow
def test_over_ranks_the_types_are_the_same_and_copies_round_alike(dense, device):
    cases = [(names, "fsdp=2") for names in NAMES[1:3]]
    cases += [
        (NAMES[3], each) for each in ("dp=2", "tp=2", "pp=2")[: 3 if device.type == "cpu" else 1]
    ]
    setups = [narrow(dense, *names, parallel={"layout": layout}) for names, layout in cases]
    exact = after_steps(World(device), narrow(dense))
    for (names, layout), first, second in zip(
        cases, *on_ranks(2, all_after_steps, setups, device=device), strict=True
    ):
        assert first[2] == {*names} and first[0] == pytest.approx(exact[0], rel=3e-3), layout
        shared = first[3].keys() & second[3].keys()
        assert all(first[3][key] == second[3][key] for key in shared) and (
            shared or "fsdp" in layout
        )


def test_offloaded_16_bit_moments_give_the_same_bits(dense, device, monkeypatch):
    monkeypatch.setattr("paceline.train.optimizer._OFFLOADED_AT_ONCE", 4096)
    plain, offloaded = (
        after_steps(World(device), narrow(dense, *NAMES[3], offload=x)) for x in (False, True)
    )
    oracle.assert_equal(offloaded[1], plain[1], 0)


def test_a_common_tokens_rows_are_not_lost_in_a_bf16_gradient(device):
    table = torch.zeros(5, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    table.grad = torch.zeros_like(table)
    ids = torch.tensor([3] * 1000 + [1], device=device)  # a bf16 sum of ones stops at 256
    embedding(ids, table, sink=GradientSink()).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 1, 0, 1000, 0]


def test_the_16_bit_copies_follow_every_change_of_the_weights(dense, device):
    def losses(copies):
        setup = Setup(dense, dtype=torch.bfloat16, tuning=Tuning(compute_copies=copies))
        rank = Rank(World(device), setup)
        seen = [rank.step(EXAMPLES).loss for _ in range(2)]
        for _, values in rank.model.weights():
            values.mul_(0.5)
        return [*seen, rank.step(EXAMPLES).loss]

    assert losses(True) == pytest.approx(losses(False), rel=0 if device.type == "cpu" else 1e-4)


def gradients(world, setups):
    return [Rank(world, each).gradients(EXAMPLES)[2] for each in setups]


@pytest.mark.parametrize(
    "lora", [LoraSettings(), LoraSettings(rank=3, targets=("down_proj",))], ids=["all", "lora"]
)
def test_tiles_and_offloaded_inputs_change_no_gradient(dense, device, lora):
    plain, *others = gradients(
        World(device),
        [
            Setup(dense, lora),
            *(Setup(dense, lora, tuning=Tuning([x] * 4, **LONG)) for x in ["none", *LEVELS]),
        ],
    )
    for each in others:
        oracle.assert_equal(each, plain)


def test_tiles_and_offloaded_inputs_over_ranks(dense, device):
    layouts = [
        {"layout": "fsdp=2"},
        {"layout": "tp=2"},
        {"layout": "pp=2", "schedule": "zero_bubble"},
    ]
    setup = Setup(dense, tuning=Tuning(["block", "norms"] * 2, **LONG))
    setups = [
        dataclasses.replace(setup, parallel=x) for x in layouts[: 3 if device.type == "cpu" else 1]
    ]
    (plain,) = gradients(World(device), [Setup(dense)])
    for each in on_ranks(2, gradients, setups, device=device)[0]:
        oracle.assert_equal(each, plain)
