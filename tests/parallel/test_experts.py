import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.data.loading.batches import Batch, MicroBatch
from paceline.data.loading.example import Example
from paceline.model.tuning import Tuning
from paceline.parallel.loss import CrossEntropy
from tests.support import oracle
from tests.support.examples import unequal_documents, write_chats
from tests.support.ranks import on_ranks
from tests.support.training import ALONE, Rank, Setup, train


@pytest.mark.parametrize("level", ["feed_forward", "block"])
def test_recomputation_and_filler_change_neither_the_balance_nor_the_load(tiny, level):
    examples, folder = unequal_documents(), tiny("mixtral")
    rank = Rank(ALONE, Setup(folder))
    whole = rank.batcher(examples)

    def outcome(multiple):
        batch = Batch([MicroBatch.pack(examples, multiple)], whole.tokens, whole.targets, 0)
        rank.model.zero_grad()
        totals = rank.model.forward_backward(batch, CrossEntropy(batch, 1.0))
        return totals, {shard.name: values.clone() for shard, values in rank.model.gradients()}

    plain, gradients = outcome(multiple=1)
    rank = Rank(ALONE, Setup(folder, tuning=Tuning([level] * 4)))
    padded, recomputed = outcome(multiple=64)

    expected = oracle.balance_loss(oracle.load(folder), examples).item()
    for totals in (plain, padded):
        assert totals.balance[:, 0].sum().item() / (4 * whole.tokens) == pytest.approx(
            expected, rel=1e-5
        )
        assert totals.balance[:, 1:].sum(1).tolist() == [2 * whole.tokens] * 4
    oracle.assert_equal(recomputed, gradients)


def gradients_and_load(world, setup, examples):
    rank = Rank(world, setup)
    return rank.gradients(examples)[2], rank.step(examples).metrics


@pytest.mark.parametrize("layout", ["fsdp=2", "fsdp=2,ep=2"])
def test_ranks_that_use_different_experts_and_leave_others_idle(tiny, tmp_path, layout):
    """A large first channel in each token's embedding decides its expert in every layer."""
    source = tiny("qwen3_moe", num_experts=4, num_experts_per_tok=1, moe_intermediate_size=24)
    folder = shutil.copytree(source, tmp_path / "model")
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][:, 0] = torch.where(torch.arange(257) < 128, 2.0, -2.0)
    for layer in range(4):
        weights[f"model.layers.{layer}.post_attention_layernorm.weight"][0] = 1
        weights[f"model.layers.{layer}.mlp.gate.weight"][:, 0] = torch.tensor([0.8, -0.8, 0, 0])
    save_file(weights, folder / "model.safetensors")
    examples = [Example(np.arange(8) + start, np.arange(8), [8]) for start in (0, 200)]

    setup = Setup(folder, parallel={"layout": layout})
    (gradients, routing), _ = on_ranks(2, gradients_and_load, setup, examples)
    assert routing["expert_load"] == [32, 32, 0, 0] and routing["idle_experts"] == 8
    oracle.assert_equal(gradients, oracle.gradients(oracle.load(folder), examples)[1], 2e-5)


def test_a_run_records_expert_load_and_the_balancing_loss_evens_it(tiny, tmp_path):
    data, values = write_chats(tmp_path / "a.jsonl"), {"training__steps": 15, "optimizer__lr": 3e-3}
    free, even = (
        train(
            tiny("mixtral"), data, tmp_path / str(weight), training__balance_weight=weight, **values
        ).metrics()[-1]
        for weight in (0, 1)
    )
    assert sum(even["expert_load"]) == even["tokens"] * 2 * 4
    assert even["max_expert_load"] < free["max_expert_load"]
    assert even["balance_loss"] < 2.2 < free["balance_loss"]
