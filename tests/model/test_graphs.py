"""Captured steps equal eager ones. With --gpu the graphs are CUDA's, and otherwise the CPU's."""

import dataclasses
import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline import api
from paceline.algorithms.dpo import Dpo
from paceline.data.loading.batches import padded_size
from paceline.data.loading.example import Example
from paceline.kernels.gradients import GradientSink
from paceline.model.decoder import Decoder
from paceline.model.tuning import Tuning
from paceline.runtime.world import World
from paceline.spec.settings.sections import LoraSettings, OptimizerSettings
from tests.support.examples import document
from tests.support.ranks import on_ranks
from tests.support.training import Rank, Setup
from tests.support.tuning import LEVELS, MODELS, whole_error

pytestmark = pytest.mark.gpu

# Two padded sizes take turns, with other lengths, counts of documents and targets each time.
STEPS = [[30, 9], [100, 20], [5, 7, 11, 13], [70, 3, 3], [64], [90, 8, 50, 2], [12], [40, 41, 42]]


def examples_of(step):
    return [document(length, length // (2 + step), step) for length in STEPS[step]]


def pairs_of(step):
    """The two sides begin alike, and so share a prefix."""
    pairs = []
    for length in STEPS[step]:
        first, second = (
            document(length + 3, length // 2 + 2, step),
            document(length + 5, length // 2 + 2),
        )
        second.tokens[: length // 2 + 1] = first.tokens[: length // 2 + 1]
        both = (
            np.concatenate([getattr(x, name) for x in (first, second)])
            for name in ("tokens", "labels")
        )
        pairs.append(Example(*both, [length + 3, length + 5]))
    return pairs


@pytest.fixture
def setup_for(tiny, device):
    def setup(model, levels=(), float8=None, **options):
        family, config = MODELS[model]
        dtype = torch.bfloat16 if float8 or device.type != "cpu" else torch.float32
        tuning, optimizer = (
            Tuning(levels, float8=float8, cuda_graphs=True),
            OptimizerSettings(eps=1e-3),
        )
        return Setup(
            tiny(family, **config),
            budget=128,
            dtype=dtype,
            tuning=tuning,
            optimizer=optimizer,
            **options,
        )

    return setup


def eager(setup):
    return dataclasses.replace(
        setup, parallel={}, tuning=dataclasses.replace(setup.tuning, cuda_graphs=False)
    )


def take_steps(world, setup, is_dpo=False):
    """Each step's figures, the change of the weights, and the micro-batches that were no replay."""
    rank, figures = Rank(world, setup), []
    rank.batcher, before = dataclasses.replace(rank.batcher, shares_prefixes=is_dpo), rank.weights()
    for step in [*range(len(STEPS))] * (1 + is_dpo):
        examples = pairs_of(step) if is_dpo else examples_of(step)
        dpo = api.load_settings(None, {"dpo.beta": 0.01})
        loss = is_dpo and Dpo.dummy_loss(dpo, examples, None, world.device)
        result = rank.step(examples, loss=loss)
        figures.append([result.loss, result.grad_norm, result.metrics.get("balance_loss", 0)])
    change = {name: each - before[name] for name, each in rank.weights().items()}
    return np.array(figures), change, rank.model.warm_ups


def assert_same_steps(actual, expected, setup):
    tolerance = 2e-5 if setup.dtype == torch.float32 else 0.03
    assert actual[0] == pytest.approx(expected[0], rel=tolerance)
    assert whole_error(actual[1], expected[1]) < 10 * tolerance


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("dense", {}),
        ("dense", {"levels": ["none", *LEVELS], "lora": LoraSettings(rank=3, base_bits=4)}),
        ("windowed", {"levels": ["block"] * 4}),
        ("windowed", {"float8": "tensor"}),
        ("experts", {"levels": ["none", *LEVELS], "balance_weight": 0.5}),
    ],
    ids=["dense", "qlora", "recomputed", "float8", "experts"],
)
def test_steps_of_changing_sizes(setup_for, device, model, options, caplog):
    setup = setup_for(model, **options)
    captured, plain = (take_steps(World(device), each) for each in (setup, eager(setup)))
    assert_same_steps(captured, plain, setup)
    assert captured[2] == 4 and not caplog.records  # of nine micro-batches in two sizes


def test_pairs_that_share_a_prefix(setup_for, device, caplog):
    setup = setup_for("windowed")
    captured, plain = (take_steps(World(device), each, True) for each in (setup, eager(setup)))
    assert_same_steps(captured, plain, setup)
    assert 0 < captured[2] < 16 and not caplog.records


def test_two_replicas_equal_one_process(setup_for, device):
    setup = setup_for("dense", parallel={"layout": "dp=2"})
    first, _ = on_ranks(2, take_steps, setup, device=device)
    assert_same_steps(first, take_steps(World(device), eager(setup)), setup)
    assert first[2] > 0


@pytest.mark.parametrize("fault", ["reads a value", "no memory to capture", "no memory beside"])
def test_a_failure_falls_back_with_one_notice_and_the_same_result(
    setup_for, device, fault, monkeypatch, caplog
):
    setup = setup_for("dense")
    plain = take_steps(World(device), eager(setup))
    forward, add_product, passes = Decoder.forward, GradientSink.add_product, []

    def counted(self, *given):
        hidden = forward(self, *given)
        passes.append(0)
        return hidden * (hidden.isfinite().all().item() if fault == "reads a value" else 1)

    def failing(self, *given):
        """Part of the way through a backward pass, when some gradients have been added to."""
        passes[-1] += 1
        if (len(passes), passes[-1]) == (
            {"no memory to capture": 3, "no memory beside": 2}.get(fault),
            7,
        ):
            raise torch.OutOfMemoryError("out of memory")
        add_product(self, *given)

    monkeypatch.setattr(Decoder, "forward", counted)
    monkeypatch.setattr(GradientSink, "add_product", failing)
    with caplog.at_level(logging.WARNING):
        assert_same_steps(take_steps(World(device), setup), plain, setup)
    assert ["now run eagerly" in each.message for each in caplog.records] == [True]


@given(st.integers(1, 1 << 20))
def test_padding_is_at_most_an_eighth(count):
    size = padded_size(count)
    assert count <= size <= max(count * 1.125, count + 63) and padded_size(size) == size
