"""Whole runs with recomputation, float8, packed weights and an offloaded optimiser."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from paceline import api
from paceline.data.loading.loader import load_data
from paceline.spec.model.source import locate_model
from tests.support import oracle
from tests.support.examples import write_chats
from tests.support.training import settings, train
from tests.support.tuning import rounded_copy

STEPS = {"training__steps": 4, "training__batch_size": 3}


@pytest.fixture
def data(tmp_path):
    return write_chats(tmp_path / "chats.jsonl")


def weights_of(run):
    return load_file(run.model_dir / "model.safetensors")


def test_a_run_can_go_on_with_exact_savings_and_end_the_same(tiny, data, tmp_path, capsys):
    plain = train(tiny(), data, tmp_path / "plain", checkpoint__keep_every=2, **STEPS)
    first = min((plain.path / "checkpoints").glob("*2"))
    shutil.copytree(first, tmp_path / "store" / first.name)
    savings = {"training__recompute": "selective", "training__offload_optimizer": True}
    saving = train(
        tiny(),
        data,
        tmp_path / "saving",
        checkpoint__dir=str(tmp_path / "store"),
        **savings,
        **STEPS,
    )
    assert [each["step"] for each in saving.metrics()] == [3, 4]
    oracle.assert_equal(weights_of(saving), weights_of(plain), 0)
    assert saving.events("model_built")[0]["recompute"] == {"feed_forward": 3, "norms": 1}
    assert (
        "on the host, recomputing the feed-forward layer and norms in 3" in capsys.readouterr().err
    )


def test_auto_recomputes_what_the_plan_needs_and_no_more(tiny, tmp_path):
    (text := tmp_path / "text.txt").write_text("To be, or not to be. " * 99)
    values = {"data__seq_len": 256, "training__batch_size": 1, "training__steps": 1}
    device = '[device]\nname="small"\nkind="cpu"\nfp32_tflops=1\nmemory_gb_per_s=9\ntaken_gib=0\n'
    links = "[node_link]\ngb_per_s=1\n[network]\ngb_per_s=1\n"

    def given(memory_gib):
        (path := tmp_path / "cluster.toml").write_text(f"{device}memory_gib={memory_gib}\n{links}")
        return {"parallel__cluster": str(path), "parallel__devices": 1} | values

    (roomy,) = api.plan(settings(tiny(), text, **given(1))).plans
    tight = given((roomy.peak_memory_gib - 0.25 * roomy.memory_parts_gib["activations"]) / 0.95)
    run = train(tiny(), text, tmp_path / "run", **tight)
    share = api.load_settings(run.settings_file).training.recompute
    assert roomy.recompute == "none" and 0.15 < share < 0.4 and run.plan()["fits"]
    assert run.events("model_built")[0]["recompute"].keys() == {"feed_forward", "norms"}


def test_float8_reports_its_losses_and_is_a_change_to_the_run(tiny, data, tmp_path):
    fp8 = {"training__precision": "fp8"} | STEPS
    run = train(tiny(), data, tmp_path / "run", **fp8)
    assert all(
        0 < each["fp8_underflow"] < 0.1 and not each["fp8_overflow"] for each in run.metrics()
    )
    assert {each.dtype for each in weights_of(run).values()} == {torch.bfloat16}
    with pytest.raises(api.UserError, match='fp8_scaling was "tensor" and is "row"'):
        train(tiny(), data, run.path, training__fp8_scaling="row", **fp8)


def test_a_merged_qlora_is_the_model_that_was_trained(tiny, data, tmp_path):
    from peft import PeftModel

    values = {
        "lora__rank": 3,
        "lora__base_bits": 4,
        "data__eval": str(data),
        "optimizer__lr": 0.01,
    } | STEPS
    adapter = train(tiny(), data, tmp_path / "adapter", **values)
    merged = train(tiny(), data, tmp_path / "merged", lora__merge=True, **values)
    exported = api.export(adapter.path, tmp_path / "exported", merge=True).model_dir
    base = oracle.load(rounded_copy(tiny(), tmp_path / "rounded", 4))
    models = [
        PeftModel.from_pretrained(base, adapter.model_dir),
        *map(oracle.load, (merged.model_dir, exported)),
    ]
    _, examples = next(
        load_data(
            settings(tiny(), data, **values), locate_model(str(tiny()), weights=True)
        ).datasets.held_out(99)
    )
    for model in models:
        assert oracle.loss(model, examples).item() == pytest.approx(
            adapter.metrics()[-1]["eval_loss"], rel=1e-5
        )
    with pytest.raises(api.UserError, match="base_bits was 4 and is 8"):
        train(tiny(), data, adapter.path, **values | {"lora__base_bits": 8})


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"training__fp8_scaling": "row"}, "needs --precision fp8"),
        ({"lora__base_bits": 4}, "no effect without --lora-rank"),
        ({"lora__base_bits": 3, "lora__rank": 2}, "lora.base_bits"),
        ({"lora__base_bits": 4, "lora__rank": 2, "training__precision": "fp8"}, "Drop one"),
        ({"training__recompute": 1.5}, "training.recompute"),
    ],
)
def test_savings_that_make_no_sense_are_refused(tiny, data, tmp_path, values, named):
    with pytest.raises(api.UserError, match=named):
        train(tiny(), data, tmp_path / "run", **values)
