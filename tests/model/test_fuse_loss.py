"""The fused loss in someone else's training loop."""

import copy
import inspect

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from paceline.api import UserError, kernels
from tests.support import oracle
from tests.support.ranks import on_ranks
from tests.support.tuning import FOREIGN, whole_error

MODELS = FOREIGN | {"llama": {}, "mixtral": {"output_router_logits": True}}
TOKENS = torch.randint(257, (2, 9), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(TOKENS % 3 == 0, -100)


def outcome(model, device="cpu", **more):
    model.zero_grad()
    output = model(TOKENS.to(device), labels=LABELS.to(device), **more)
    output.loss.backward()
    return output, {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def assert_same(model, tolerance=1e-5, **more):
    plain, expected = outcome(model, **more)
    fused, gradients = outcome(kernels.fuse_loss(model), **more)
    assert fused.logits is None and fused[0] is fused.loss
    assert fused.loss.item() == pytest.approx(plain.loss.item(), rel=tolerance)
    assert whole_error(gradients, expected) < tolerance


@pytest.mark.parametrize("family", MODELS)
def test_the_loss_and_gradients_are_the_models_own(tiny, family):
    assert_same(oracle.load(tiny(family, **MODELS[family])))


@pytest.mark.gpu
def test_under_autocast(tiny, device):
    model = oracle.load(tiny()).to(device)
    model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)  # as accelerate does
    assert_same(model, 0.02, device=device)


def test_with_adapters_and_the_count_that_a_trainer_gives(tiny):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    assert_same(get_peft_model(oracle.load(tiny()), lora), num_items_in_batch=torch.tensor(40))


def test_another_label_can_be_the_ignored_one(tiny, monkeypatch):
    monkeypatch.setitem(globals(), "LABELS", LABELS.clamp(min=0))
    assert_same(oracle.load(tiny()), ignore_index=0)


def test_all_else_is_as_it_was(tiny):
    model = oracle.load(tiny()).train()
    logits, signature = model(TOKENS).logits, inspect.signature(model.forward)
    kernels.fuse_loss(kernels.fuse_loss(model))
    assert model(TOKENS).logits.equal(logits) and inspect.signature(model.forward) == signature
    assert all(each.training for each in model.modules())
    twin = copy.deepcopy(model)
    twin(TOKENS, labels=LABELS).loss.backward()
    assert model.lm_head.weight.grad is None and twin.lm_head.weight.grad is not None


def sharded_gradients(world, folder):
    model = kernels.fuse_loss(oracle.load(folder))
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module)
    return {name: each.full_tensor() for name, each in outcome(model)[1].items()}


@pytest.mark.slow
def test_under_fsdp_with_a_head_that_is_sharded_by_itself(tiny):
    gradients, _ = on_ranks(2, sharded_gradients, tiny())
    oracle.assert_equal(gradients, outcome(oracle.load(tiny()))[1])


def test_a_model_that_it_would_change_is_refused(tiny):
    with pytest.raises(UserError, match="output layer is a plain"):
        kernels.fuse_loss(oracle.load(tiny()).model)
    model = oracle.load(tiny())
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(-5, 9))
    with pytest.raises(UserError, match="in a way that the fused loss cannot"):
        kernels.fuse_loss(model)
    model = oracle.load(tiny())
    model.loss_function = lambda logits, **_: logits.mean()
    with pytest.raises(UserError, match="in a way that the fused loss cannot"):
        kernels.fuse_loss(model)
