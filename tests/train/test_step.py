import math

import pytest
import torch

from paceline.data.loading.batches import Batch
from paceline.parallel.loss import CrossEntropy, Loss
from paceline.spec.settings.sections import LoraSettings, OptimizerSettings
from paceline.train.optimizer import Optimizer
from tests.support import oracle
from tests.support.examples import document, unequal_documents
from tests.support.ranks import on_ranks
from tests.support.training import ALONE, Rank, Setup


def test_steps_equal_transformers_with_torch_adamw_and_clipping(tiny):
    settings = OptimizerSettings(weight_decay=0.3, clip_norm=0.5, eps=1e-3)  # clipping shows by eps
    rank, model = Rank(ALONE, Setup(tiny("qwen2"), optimizer=settings)), oracle.load(tiny("qwen2"))
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == 2], "weight_decay": 0.3},
        {"params": [w for w in model.parameters() if w.ndim == 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95), eps=1e-3)
    for seed in range(4):
        loss, _ = oracle.gradients(model, unequal_documents(seed))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        adamw.step()
        result = rank.step(unequal_documents(seed), lr=1e-2)
        assert norm > 0.5 and (result.loss, result.grad_norm) == pytest.approx(
            (loss, norm), rel=1e-5
        )
    oracle.assert_equal(rank.weights(), dict(model.named_parameters()))


def test_every_target_weighs_the_same_whatever_its_micro_batch():
    batches = [torch.tensor([-4.0]), torch.full((9,), -1.0)]
    loss = CrossEntropy(Batch([], tokens=12, targets=10, flops=0))
    assert sum(loss(each, None).sum() for each in batches) == pytest.approx(1.3)


def skipped_steps(world, setup):
    rank = Rank(world, setup)
    rank.step(unequal_documents())
    before = rank.state()

    class Scaled(Loss):
        def __call__(self, log_probs, index):
            return log_probs * (math.inf if world.rank == world.size - 1 else 1.0)

    results = [
        rank.step([document(9, prompt=9), document(4, prompt=4)]),
        rank.step(
            unequal_documents(),
            loss=Scaled(),
        ),
    ]
    assert all(map(torch.equal, before, rank.state())) and rank.optimizer.steps == 1
    return [result.skipped for result in results], rank.step(unequal_documents(1))


def test_all_ranks_skip_a_step_without_targets_or_with_infinity(tiny):
    unbroken = Rank(ALONE, Setup(tiny()))
    expected = [unbroken.step(unequal_documents(seed)) for seed in (0, 1)][1]
    for causes, after in [
        *on_ranks(2, skipped_steps, Setup(tiny())),
        skipped_steps(ALONE, Setup(tiny())),
    ]:
        assert causes == ["it has no target tokens", "its loss or gradient is not finite"]
        assert after.grad_norm == pytest.approx(expected.grad_norm, rel=1e-4)


def test_nan_at_a_position_without_a_target_leaves_the_loss(tiny):
    rank, example = Rank(ALONE, Setup(tiny())), document(12, prompt=5)
    expected = rank.gradients([example])[0]

    def poison(module, inputs, output):
        is_last_norm = getattr(module, "slices", {}).get("weight", [None])[0]
        if is_last_norm and is_last_norm.name == "model.norm.weight":
            return output[0].index_fill(0, torch.arange(4), torch.nan), output[1]
        return None

    with torch.nn.modules.module.register_module_forward_hook(poison):
        assert rank.gradients([example])[0] == expected


def test_small_updates_reach_weights_that_were_loaded_from_bf16(tiny):
    rank = Rank(ALONE, Setup(tiny(dtype=torch.bfloat16), dtype=torch.bfloat16))
    weight = next(iter(rank.model.trained))
    weight.detach().fill_(1)
    optimizer = Optimizer({weight: "w"}, OptimizerSettings(weight_decay=0))
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step(1e-5, torch.tensor(1.0))
    assert weight[0, 0].item() == pytest.approx(0.999, abs=1e-5)


def test_lora_keeps_frozen_weights_in_16_bits_and_trains_only_its_targets(tiny):
    lora = LoraSettings(rank=2, targets=("q_proj", "v_proj"))
    rank = Rank(ALONE, Setup(tiny(), lora, dtype=torch.bfloat16))
    for shard, values in rank.model.weights():
        assert values.dtype == (torch.float32 if shard.param.is_adapter else torch.bfloat16)
    before = rank.weights()
    rank.step(unequal_documents())
    changed = {name for name, each in rank.weights().items() if not each.equal(before[name])}
    assert len(changed) == 16
    assert {name.split(".", 4)[4] for name in changed} == {
        f"{layer}.lora_{side}.weight" for layer in ("q_proj", "v_proj") for side in "AB"
    }
