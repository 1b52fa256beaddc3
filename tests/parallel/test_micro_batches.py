"""Whatever the ranks and micro-batches, the numbers are those of transformers in one process."""

import dataclasses

import numpy as np
import pytest
import torch

from paceline.data.loading.batches import Batcher
from paceline.data.loading.example import NO_TARGET, Example
from paceline.planner.cost.flops import FlopCounter
from paceline.spec.cluster.layout import Layout
from paceline.spec.model.source import locate_model
from paceline.spec.settings.sections import LoraSettings
from tests.support import oracle
from tests.support.examples import document, unequal_documents
from tests.support.ranks import on_ranks
from tests.support.training import ALONE, Rank, Setup

PRIVATE_TOKENS = [
    Example(np.array([9, 10, n, 11, n, 12]), np.array([10, 9, 11, 9, 12, NO_TARGET]), [6])
    for n in range(8)
]
BATCHES = {
    "unequal targets": unequal_documents(),
    "a private token in each micro-batch": PRIVATE_TOKENS,
    "a rank without targets": [document(40, prompt=40), document(7)],
    "a rank without examples": [document(7)],
}


def gradients_of_each_batch(world, setup):
    rank = Rank(world, setup)
    return {name: rank.gradients(examples) for name, examples in BATCHES.items()}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("ranks", "budget"), [(1, 1), (1, 1000), (2, 6), (3, 48)])
def test_gradients_equal_the_reference(tiny, ranks, budget, tied):
    folder = tiny(tie_word_embeddings=tied)
    results = on_ranks(ranks, gradients_of_each_batch, Setup(folder, budget=budget))
    for name, examples in BATCHES.items():
        loss, gradients = oracle.gradients(oracle.load(folder), examples)
        norm = torch.nn.utils.get_total_norm(gradients.values()).item()
        oracle.assert_equal(results[0][name][2], gradients)
        for result in results:
            assert result[name][:2] == pytest.approx((loss, norm), rel=1e-5)


def weights_after_steps(world, setup, steps):
    rank = Rank(world, setup)
    losses = [rank.step(unequal_documents(seed)).loss for seed in range(steps)]
    return losses, rank.weights(), sum(values.numel() for _, values in rank.model.weights())


@pytest.mark.parametrize("lora_rank", [0, 3])
def test_two_ranks_train_to_the_weights_of_one_and_each_holds_half(tiny, lora_rank):
    setup = Setup(tiny("qwen3", tie_word_embeddings=True), LoraSettings(rank=lora_rank))
    losses, weights, size = weights_after_steps(ALONE, setup, 3)
    first, second = on_ranks(2, weights_after_steps, setup, 3)
    assert first[0] == second[0] == pytest.approx(losses, rel=1e-5)
    oracle.assert_equal(first[1], weights)
    assert first[2] + second[2] == size and first[2] < 0.52 * size


def results_of_each(world, function, setups, *arguments):
    return [function(world, setup, *arguments) for setup in setups]


def test_fresh_weights_do_not_depend_on_the_layout_and_never_repeat(tiny):
    setup = Setup(tiny("mixtral", num_local_experts=4), from_scratch=True)
    _, alone, _ = weights_after_steps(ALONE, setup, 0)
    layouts = ("fsdp=4", "tp=4", "pp=4", "fsdp=2,tp=2,ep=2")
    setups = [dataclasses.replace(setup, parallel={"layout": each}) for each in layouts]
    for _, weights, _ in on_ranks(4, results_of_each, weights_after_steps, setups, 0)[0]:
        oracle.assert_equal(weights, alone, tolerance=0)
    matrices = [each for each in alone.values() if each.ndim == 2]
    assert len({each[0, 0].item() for each in matrices}) == len(matrices)


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bf16_follows_one_process_in_any_layout(tiny, lora_rank):
    setup = Setup(
        tiny(tie_word_embeddings=True), LoraSettings(rank=lora_rank), dtype=torch.bfloat16
    )
    alone = gradients_of_each_batch(ALONE, setup)["unequal targets"]
    options = [{"layout": each} for each in ("dp=2,cp=2", "tp=2,pp=2")]
    options.append({"layout": "fsdp=2,pp=2", "schedule": "zero_bubble"})
    setups = [dataclasses.replace(setup, parallel=each) for each in options]
    for result in on_ranks(4, results_of_each, gradients_of_each_batch, setups)[0]:
        oracle.assert_equal(result["unequal targets"][2], alone[2], tolerance=0.05)


def test_ranks_that_share_tokens_get_the_same_ones_and_each_example_goes_once(tiny):
    shape = locate_model(str(tiny()), weights=False).spec
    examples = [Example(np.array([n, n]), np.array([n, NO_TARGET]), [2]) for n in range(96)]
    hands = [
        Batcher(FlopCounter(shape, LoraSettings()), 10, Layout(dp=2, tp=2, pp=2), rank)(examples)
        for rank in range(8)
    ]
    seen = [
        [n for batch in hand.micro_batches for n in batch.target_ids.tolist()] for hand in hands
    ]
    assert seen == [seen[0], seen[0], seen[2], seen[2]] * 2
    assert sorted(seen[0] + seen[2]) == list(range(96))
