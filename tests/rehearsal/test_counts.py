"""`paceline profile --cluster`, and the counts that it gives for real shapes."""

import json
import re

import pytest

from benchmarks import synthetic
from paceline import api
from paceline.cli.main import main
from tests.support.examples import write_chats
from tests.support.rehearsal import launches_of, settings_for, write_config

NARROW = {f"optimizer__{each}_dtype": "bf16" for each in ("moments", "gradients", "weights")}


def assert_planned_alike(settings, step):
    """The plan's memory without what the allocator holds idle, against the count."""
    (plan,) = api.plan(settings).plans
    parts = plan.memory_parts_gib
    allocated = plan.peak_memory_gib - parts["slack"] - parts["cache"]
    assert plan.fits and step.fits and allocated == pytest.approx(step.peak_memory_gib, rel=0.1)
    assert plan.cuda_graphs == step.cuda_graphs and step.syncs == 1


@pytest.mark.slow
def test_a_large_step_spends_at_most_34_ms_outside_matmuls_and_attention():
    settings = settings_for("qwen3-0.6b", data__seq_len=2048)
    step = api.profile_step(settings)
    assert step.other_s <= 0.034 and not step.cuda_graphs
    weights, pairs = 28 * 1024 * (4096 + 2048 + 3 * 3072) + 151936 * 1024, 8 * 2048 * 2049 / 2
    assert step.matmul_s == pytest.approx(6 * weights * 16384 / 700e12, rel=1e-6)
    assert step.attention_s == pytest.approx(28 * 3.5 * 4 * 2048 * pairs / 700e12, rel=1e-6)
    assert launches_of(step, "adamw_update") == 2  # its table of addresses, and one kernel
    passes = [
        each.seconds for each in step.operators if each.name in ("_to_copy", "zero_", "add", "cat")
    ]
    assert sum(passes) < 1e-4  # no cast, clearing, residual add or merge is a pass of its own
    assert_planned_alike(settings, step)


@pytest.mark.slow
def test_lora_on_eight_chats_takes_at_most_2200_launches_from_graphs():
    settings = settings_for("qwen3-8b", data__seq_len=164, lora__rank=16)
    step = api.profile_step(settings)
    assert step.launches <= 2200 and step.host_launches < 100 and step.syncs == 1


@pytest.mark.slow
def test_a_row_of_350000_tokens_fits_under_qlora_as_the_planner_advises(tmp_path):
    """All 32 layers are planned. Three are rehearsed, since each takes seconds."""
    qlora = {
        "lora__rank": 16,
        "lora__base_bits": 4,
        "training__batch_size": 1,
        "data__seq_len": 350_000,
    }
    advice = api.plan(settings_for("llama3-8b", **qlora)).advice[0]
    assert advice == "--set training.mlp_tile_tokens=16384 --set training.offload_activations=true"
    tiled = {"training__mlp_tile_tokens": 16384, "training__offload_activations": True}
    assert api.plan(settings_for("llama3-8b", **qlora, **tiled)).plans[0].fits
    shallow = synthetic.config_of("llama3-8b") | {"num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(shallow))
    tiled |= {"training__recompute": "full"}
    step = api.profile_step(settings := settings_for(tmp_path, **qlora, **tiled))
    assert step.host_memory_gib == pytest.approx(3 * 350_000 * 4096 * 2 / 2**30)
    assert_planned_alike(settings, step)


@pytest.mark.slow
def test_all_weights_of_qwen3_8b_fit_with_16_bit_state_and_nothing_offloaded():
    row = {"data__seq_len": 4096, "training__batch_size": 1}
    flags = " ".join(f"--set {name.replace('__', '.')}=bf16" for name in NARROW)
    assert flags in api.plan(settings_for("qwen3-8b", **row)).advice
    step = api.profile_step(settings := settings_for("qwen3-8b", **row, **NARROW))
    assert step.peak_memory_gib > 8 * 8.19e9 / 2**30 and not step.host_memory_gib
    assert_planned_alike(settings, step)


@pytest.mark.slow
def test_a_real_model_with_experts_waits_once():
    values = {"lora__rank": 16, "data__seq_len": 1024}
    settings = settings_for("qwen3-30b-a3b", "1xh200", **values)
    assert_planned_alike(settings, api.profile_step(settings))


def test_the_command_takes_real_data(tiny, tmp_path, capsys):
    line = ["profile", f"--model={tiny()}", "--cluster=1xh100", "--batch-size=12", "--lr=1e-4"]
    line += [f"--data={write_chats(tmp_path / 'chats.jsonl')}"]
    assert main([*line, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {"launches", "syncs", "matmul_s", "attention_s", "other_s"} <= found.keys()
    settings = api.load_settings(
        None, {"model.name": str(tiny()), "data.train": str(tmp_path / "chats.jsonl")}
    )
    assert found["tokens"] == api.preview(settings).tokens
    assert main(line) == 0
    shown = capsys.readouterr().out
    assert f"Launches: {found['launches']:,}" in shown and "Nothing was timed" in shown


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cluster 1xtrainium2", "not a GPU"),
        ("--cluster 1xh100 --model dbrx", "does not implement"),
        ("--cluster 2xh100 --rank 2", "--rank must be from 0 to 1"),
        ("--cluster 1xh100 --layers 1", "drop --layers"),
        ("--cluster 1xh100 --data missing.jsonl", "missing.jsonl does not exist"),
        ("--cluster 1xa100 --precision fp8", "no fp8 rate"),
        ("--cluster 1xh100 --set training.compile=true", "not training.compile"),
        ("--cluster 1xh100 --seq-len 4096 --batch-size 99999", "Lower --batch-size"),
        ("--cluster 2xh100 --layout tp=2 --set training.cuda_graphs=true", "--layout dp=2"),
        (
            "--cluster 1xh100 --precision fp32 --set optimizer.weights_dtype=bf16",
            "--precision bf16",
        ),
        ("--batch-size 4", "--batch-size is for a whole step"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused(tmp_path, capsys, flags, cause):
    assert main(["profile", f"--model={write_config(tmp_path)}", *flags.split()]) == 2
    assert re.search(cause, capsys.readouterr().err)
