"""Whole runs through the Python API."""

import json
import shutil
from unittest import mock

import pytest
import torch

from paceline import api
from paceline.data.loading.loader import load_data
from paceline.diagnose.findings import Lines
from paceline.report.charts import figure
from paceline.spec.model.source import locate_model
from paceline.spec.run.folder import RunFolder
from tests.support import oracle
from tests.support.examples import chat, write_chats, write_jsonl
from tests.support.models import EOS, TEMPLATE, save_tokenizer
from tests.support.ranks import on_ranks
from tests.support.training import settings, train


@pytest.fixture
def chats(tmp_path):
    return write_chats(tmp_path / "chats.jsonl")


def column(folder, name):
    return [step[name] for step in folder.metrics()]


def train_here(world, run_settings):
    return api.train(run_settings)


def test_the_run_folder_holds_what_the_design_promises(tiny, chats, tmp_path):
    folder = train(tiny(), chats, tmp_path / "run", training__epochs=2, training__batch_size=5)
    assert column(folder, "step") == [1, 2, 3, 4, 5]
    assert sum(column(folder, "tokens")) == 2 * api.preview(settings(tiny(), chats)).tokens
    for name in (
        "loss",
        "grad_norm",
        "lr",
        "step_time_s",
        "tokens_per_s",
        "mfu",
        "peak_memory_gib",
    ):
        assert min(column(folder, name)) > 0
    assert max(column(folder, "mfu")) < 1 and set(column(folder, "format")) == {1}
    (started,) = folder.events("worker_started")
    assert {"time", "rank", "pid", "host", "format"} <= started.keys()

    again = api.load_settings(folder.settings_file, {"output.dir": str(tmp_path / "again")})
    assert again.optimizer.lr and again.data.seq_len and again.training.precision == "fp32"
    api.train(again)
    assert column(RunFolder(tmp_path / "again"), "loss") == column(folder, "loss")


@pytest.mark.slow
@pytest.mark.parametrize("held_out", [5, 1])
def test_logged_values_do_not_depend_on_ranks_or_micro_batches(tiny, chats, tmp_path, held_out):
    values = {"training__steps": 10, "optimizer__warmup_steps": 4, "training__eval_every": 3}
    values["data__eval"] = str(write_chats(tmp_path / "held.jsonl", held_out))
    whole = train(tiny(), chats, tmp_path / "whole", **values)
    split = train(tiny(), chats, tmp_path / "split", training__micro_batch_tokens=1, **values)
    results = on_ranks(4, train_here, settings(tiny(), chats, tmp_path / "ranks", **values))
    assert all(result == results[0] for result in results)

    held = load_data(
        settings(tiny(), values["data__eval"]), locate_model(str(tiny()), weights=False)
    )
    first, last = (
        oracle.loss(oracle.load(model), list(held.datasets.train)).item()
        for model in (tiny(), whole.model_dir)
    )
    for folder in (whole, split, RunFolder(tmp_path / "ranks")):
        assert column(folder, "lr") == column(whole, "lr")
        assert column(folder, "tokens") == column(whole, "tokens")
        assert column(folder, "loss") == pytest.approx(column(whole, "loss"), rel=1e-5)
        losses = {event["step"]: event["loss"] for event in folder.events("evaluated")}
        assert list(losses) == [0, 3, 6, 9, 10]
        assert (losses[0], losses[10]) == pytest.approx((first, last), rel=1e-5)


@pytest.mark.slow
def test_from_scratch_the_loss_follows_a_plain_transformers_loop(tiny, shared, tmp_path):
    text, steps = shared / "text/shakespeare.txt", 60
    values = {"model__from_scratch": True, "data__seq_len": 64, "training__batch_size": 4}
    start = train(tiny(), text, tmp_path / "start", training__steps=1, optimizer__lr=0, **values)
    values |= {"training__steps": steps, "optimizer__weight_decay": 0}
    run = train(tiny(), text, tmp_path / "run", **values)

    data = load_data(settings(tiny(), text, **values), locate_model(str(tiny()), weights=False))
    model, losses = oracle.load(start.model_dir), []
    adamw = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    for step, rate in enumerate(column(run, "lr"), 1):
        losses.append(oracle.gradients(model, data.step(step))[0])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.param_groups[0]["lr"] = rate
        adamw.step()
    assert losses[0] > 5.4 and losses[-1] < 3.3
    assert column(run, "loss") == pytest.approx(losses, rel=1e-3)


@pytest.mark.parametrize(("terminator", "stop"), [("<eos>", EOS), ("<end>", EOS + 1)])
def test_a_model_that_learned_one_chat_answers_it_and_stops(tiny, tmp_path, terminator, stop):
    from transformers import AutoTokenizer

    model = shutil.copytree(tiny(vocab_size=258), tmp_path / "model")
    save_tokenizer(model, TEMPLATE.replace("<eos>", terminator), ("<eos>", "<end>"))
    data = write_jsonl(tmp_path / "one.jsonl", [{"messages": chat("Hi", "Hello!")}])
    values = {"training__steps": 40, "training__batch_size": 1, "optimizer__lr": 5e-3}
    result = train(model, data, tmp_path / "run", **values).model_dir
    tokenizer = AutoTokenizer.from_pretrained(result)
    prompt = tokenizer.apply_chat_template(
        chat("Hi"), add_generation_prompt=True, return_tensors="pt"
    )
    output = oracle.load(result).generate(**prompt, max_new_tokens=30, do_sample=False)
    assert output[0, prompt["input_ids"].shape[1] :].tolist() == [*b"Hello!", stop]


@pytest.mark.parametrize("steps", [50, 5])
def test_a_run_that_diverges_stops_with_valid_records_and_no_model(tiny, chats, tmp_path, steps):
    with pytest.raises(api.RunError, match="in a row were skipped"):
        train(tiny(), chats, tmp_path / "run", training__steps=steps, optimizer__lr=1e30)
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1], parse_constant=pytest.fail)["grad_norm"] is None
    assert not (tmp_path / "run/model").exists()


def test_tensorboard_gets_the_same_losses(tiny, chats, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = train(tiny(), chats, tmp_path / "run", output__tensorboard=True, data__holdout=0.2)
    events = EventAccumulator(str(folder.path / "tensorboard")).Reload()
    assert [each.value for each in events.Scalars("loss")] == pytest.approx(column(folder, "loss"))
    assert [each.step for each in events.Scalars("eval_loss")] == [0, 2]


def test_weights_and_biases_gets_the_same_losses(tiny, chats, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        folder = train(tiny(), chats, tmp_path / "run", output__wandb_project="test")
    finally:
        wandb.teardown()
    (log,) = folder.path.glob("wandb/offline-run-*/*.wandb")
    assert all(f"{loss:.12f}"[:-3].encode() in log.read_bytes() for loss in column(folder, "loss"))


def test_weights_and_biases_is_given_steps_that_are_taken_again(tiny, chats, tmp_path, monkeypatch):
    run = mock.MagicMock()
    monkeypatch.setattr("wandb.init", lambda **_: run)
    train(tiny(), chats, tmp_path / "run", output__wandb_project="test")
    run.define_metric.assert_called_once_with("*", step_metric="step")
    assert [(x.args[0]["step"], x.kwargs) for x in run.log.call_args_list] == [(1, {}), (2, {})]


def test_the_report_has_the_optimisers_curves_and_counts_slow_steps_against_goodput(
    tiny, chats, tmp_path
):
    folder = train(tiny(), chats, tmp_path / "run", training__steps=40, training__batch_size=1)
    steps = [
        x | {"step_time_s": 500.0 if 10 <= x["step"] < 20 else 100.0} for x in folder.metrics()
    ]
    write_jsonl(folder.path / "metrics.jsonl", [each | {"tokens": 9} for each in steps])
    found = api.diagnose(folder.path, html=tmp_path / "page.html").as_dict()
    assert found["lost_share"] > 0.4 and found["goodput"] + found["lost_share"] == pytest.approx(1)
    page = (tmp_path / "page.html").read_text()
    assert all(each in page for each in ("Learning rate", "Gradient norm", "training.batch_size"))
    assert figure(Lines("Share", "", "", {"None": ([1, 2], [0, 0])}))["layout"]["yaxis"][
        "range"
    ] == [0, 1]
