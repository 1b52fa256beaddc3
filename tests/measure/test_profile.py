import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from paceline import api
from paceline.measure import rates
from paceline.planner.cost.memory import saved_activations
from paceline.planner.cost.weights import count_parameters
from paceline.planner.workload import RankWork
from tests.support.planning import asking, costs
from tests.support.ranks import on_ranks


@pytest.fixture(autouse=True)
def _known_roofline(monkeypatch):
    monkeypatch.setattr(rates, "matmul_rate", lambda *_: 1e11)
    monkeypatch.setattr(rates, "memory_rate", lambda *_: 2e10)


def by_name(profile):
    return {module.name: module for module in profile.modules}


@pytest.mark.parametrize(
    ("family", "config", "values"),
    [
        ("llama", {}, {}),
        ("llama", {"tie_word_embeddings": True}, {"training__precision": "bf16"}),
        ("llama", {}, {"lora__rank": 4, "lora__targets": "q_proj,v_proj,down_proj"}),
        ("mistral", {"sliding_window": 7}, {}),
        ("qwen2", {}, {}),
        ("qwen3", {}, {}),
        ("mixtral", {}, {}),
    ],
)
def test_the_planner_predicts_what_is_counted(tiny, family, config, values):
    folder, values = tiny(family, **config), {"training__precision": "fp32"} | values
    whole = api.profile_model(asking(folder, data__seq_len=48, **values)).modules[0]
    workload = costs(folder, batch=1, length=48, **values).workload
    assert whole.forward_flops + whole.backward_flops == pytest.approx(workload.flops, rel=1e-12)
    assert whole.saved_bytes == saved_activations(workload, RankWork(48))
    assert workload.lora.rank or whole.parameters == count_parameters(workload.spec)


def test_each_module_gets_its_own_and_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(256, 512, bias=False), nn.ReLU(inplace=True), nn.Linear(512, 2))
    model.extend([nn.BatchNorm1d(2), nn.Dropout()])
    x, state = torch.randn(128, 256), torch.get_rng_state()
    found = by_name(api.profile(model, x))
    assert (found["0"].forward_flops, found["0"].backward_flops) == (2 * 128 * 256 * 512,) * 2
    assert found["2"].backward_flops == 2 * found["2"].forward_flops == 4 * 128 * 512 * 2
    assert [found[name].saved_bytes for name in "012"] == [x.nbytes, 128 * 512 * 4, 0]
    assert (found["0"].bound, found["1"].bound) == ("compute", "memory")
    assert all(found[name].forward_s > 0 and found[name].backward_s > 0 for name in "01234")
    assert found[""].parameters == 256 * 512 + 513 * 2 + 4
    assert all(each.grad is None for each in model.parameters())
    assert model[3].num_batches_tracked == 0 and torch.equal(torch.get_rng_state(), state)


def test_a_transformers_model_has_its_causal_attention_counted(tiny):
    from transformers import AutoModelForCausalLM

    ids = torch.arange(48)[None]
    model = AutoModelForCausalLM.from_pretrained(tiny(), attn_implementation="sdpa")
    found = by_name(api.profile(model, ids, labels=ids))
    expected = costs(tiny(), batch=1, length=48).workload.flops
    rotation = found["model.rotary_emb"].forward_flops
    assert found[""].forward_flops + found[""].backward_flops - rotation == pytest.approx(expected)


def _profile_a_sharded_model(world):
    rates.matmul_rate = rates.memory_rate = lambda *_: 1e10
    model = nn.Sequential(nn.Linear(32, 64, bias=False), nn.ReLU(), nn.Linear(64, 32, bias=False))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    return by_name(api.profile(model, torch.ones(10, 32, requires_grad=True)))


def test_sharded_tensors_count_as_this_ranks_part():
    for found in on_ranks(2, _profile_a_sharded_model):
        assert found["0"].parameters == 32 * 32
        assert found[""].forward_flops * 2 == found[""].backward_flops == 8 * 10 * 32 * 32


def test_fused_layers_are_counted_and_inputs_keep_their_graphs():
    x = nn.Linear(8, 8)(torch.ones(5, 3, 8))
    lstm = api.profile(nn.LSTM(8, 16), x).modules[0]
    assert lstm.forward_flops == 2 * 5 * 3 * 4 * 16 * (8 + 16)
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    trained = api.profile(attention, x, x, x).modules[0]
    with torch.no_grad():
        assert (
            api.profile(attention.eval(), x, x, x).modules[0].forward_flops == trained.forward_flops
        )
    x.sum().backward()
