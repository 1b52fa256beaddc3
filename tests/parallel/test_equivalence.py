"""Whatever the ranks and micro-batches, the numbers are those of transformers in one process."""

import numpy as np
import pytest
import torch

from paceline.data.shards import NO_TARGET, Example
from paceline.spec.settings import LoraSettings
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


def test_fresh_weights_do_not_depend_on_the_ranks(tiny):
    setup = Setup(tiny(), from_scratch=True)
    _, alone, _ = weights_after_steps(ALONE, setup, 0)
    oracle.assert_equal(on_ranks(3, weights_after_steps, setup, 0)[0][1], alone, tolerance=0)
    matrices = [each for each in alone.values() if each.ndim == 2]
    assert len({each[0, 0].item() for each in matrices}) == len(matrices)


def test_sharded_bf16_with_frozen_weights_follows_one_process(tiny):
    setup = Setup(tiny(), LoraSettings(rank=4), dtype=torch.bfloat16)
    alone = gradients_of_each_batch(ALONE, setup)["unequal targets"]
    sharded = on_ranks(2, gradients_of_each_batch, setup)[0]["unequal targets"]
    oracle.assert_equal(sharded[2], alone[2], tolerance=0.03)
