import pytest
import torch

from tests.support import oracle, training
from tests.support.examples import write_jsonl
from tests.support.stopping import log, train_until

MUON = {"optimizer__name": "muon", "optimizer__lr": 0.003, "optimizer__eps": 1e-3}
TEXT = "Whoever takes this long a text is shown each of its many letters, and then some."


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": TEXT}])


def test_three_steps_equal_pytorchs_own(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # which it rounds to
    values = {"training__steps": 3, "training__batch_size": 1, "optimizer__min_lr_ratio": 1}
    run = training.train(
        tiny(), data, tmp_path / "run", optimizer__weight_decay=0.5, **MUON, **values
    )
    model, tokens = oracle.load(tiny()).float(), torch.tensor([[*TEXT.encode(), 256]])
    named, first = dict(model.named_parameters()), oracle.load(tiny()).float().state_dict()
    matrices = [x for name, x in named.items() if "_proj" in name]
    others = [
        {"params": x, "weight_decay": 0.5 * (x.ndim > 1)}
        for n, x in named.items()
        if "_proj" not in n
    ]
    optimizers = [
        torch.optim.Muon(matrices, 0.003, 0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.003, (0.9, 0.95), 1e-3),
    ]
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for each in optimizers:
            each.step()
            each.zero_grad()
    for name, ours in oracle.load(run.model_dir).state_dict().items():
        assert (ours - named[name]).norm() < 1e-3 * (named[name] - first[name]).norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "more"),
    [
        ("llama", "fsdp=2", {}),
        ("llama", "dp=2,tp=4", {"lora__rank": 4}),
        ("qwen3_moe", "fsdp=2,ep=2,pp=2", {}),
    ],
)
def test_it_resumes_in_any_layout_as_if_alone(tiny, data, tmp_path, family, layout, more):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny(family, **experts if family == "qwen3_moe" else {})
    values = {"training__steps": 5, "data__seq_len": 20, "training__batch_size": 4, **MUON, **more}
    alone = training.train(model, data, tmp_path / "alone", **values)
    train_until(2, training.settings(model, data, tmp_path / "run", **values))
    spread = training.train(model, data, tmp_path / "run", parallel__layout=layout, **values)
    assert sum(log(spread), ()) == pytest.approx(sum(log(alone), ()), rel=2e-4)
