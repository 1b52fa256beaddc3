"""Forks, skipped batches, rewinds, the best checkpoint and a command after each save."""

import json
import shlex
import sys

import pytest
import torch

from paceline import api
from paceline.algorithms.sft import Sft
from paceline.cli.main import main
from paceline.data.loading.loader import load_data
from paceline.spec.run.folder import RunFolder
from paceline.train.callbacks.rewind import SpikeWatch
from paceline.train.trainer import Trainer
from tests.support import training
from tests.support.examples import write_chats, write_jsonl
from tests.support.stopping import log, train_until, weights

KEPT = {"training__steps": 8, "training__batch_size": 3, "checkpoint__keep_every": 4}


@pytest.fixture(scope="module")
def parent(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forks")
    return training.train(tiny(), write_chats(folder / "a.jsonl", 40), folder / "parent", **KEPT)


def fork(parent, out, **values):
    values = {key.replace("__", "."): x for key, x in values.items()} | {"output.dir": str(out)}
    api.train(api.fork_settings(parent.path, values, step=4))
    return RunFolder(out)


def test_a_fork_with_no_changes_equals_its_parent(parent, tmp_path, capsys):
    assert main(["train", f"--fork={parent.path}", "--step=4", f"--out={tmp_path}"]) == 0
    child = RunFolder(tmp_path)
    assert log(child) == log(parent)[4:] and weights(child) == weights(parent)
    assert child.events("forked")[0]["changes"] == []
    tokens = sum(step["tokens"] for step in parent.metrics()[4:])
    assert f"Trained steps 5 to 8 on {tokens:,} tokens" in capsys.readouterr().out


def test_a_fork_with_a_new_rate_and_a_skip_resumes_and_can_be_repeated(parent, tmp_path):
    values = {"optimizer.lr": 0.01, "data.skip.6": 1, "output.dir": str(tmp_path / "child")}
    train_until(5, settings := api.fork_settings(parent.path, values, step=4))
    child = RunFolder(api.train(settings).run_dir)
    tokens = log(parent, "tokens")
    assert log(child, "tokens")[:3] == [tokens[4], *tokens[6:]] != tokens[4:7]
    assert "optimizer.lr was 0.0002 and is 0.01" in child.events("forked")[0]["changes"]
    api.train(api.load_settings(child.settings_file, {"output.dir": str(tmp_path / "again")}))
    assert weights(RunFolder(tmp_path / "again")) == weights(child) != weights(parent)


def test_a_fork_into_a_mixture_reports_each_source(parent, tmp_path):
    new = str(write_jsonl(tmp_path / "b.jsonl", [{"text": "z" * 99}] * 5))
    sources = {"old": {"data": str(parent.path.with_name("a.jsonl")), "weight": 2}}
    sources["new"] = {"data": new, "weight": 1}
    last = fork(parent, tmp_path / "run", data__mixture=sources, data__holdout=0.1).metrics()[-1]
    assert (last["epochs_old"], last["epochs_new"]) == (20 / 36, 4)
    for kind in ("loss", "eval_loss"):
        assert min(both := [last[f"{kind}_old"], last[f"{kind}_new"]]) < last[kind] < max(both)


def test_a_fork_onto_other_data_has_a_whole_epoch_of_it_and_keeps_its_parent(parent, tmp_path):
    new = str(write_jsonl(tmp_path / "b.jsonl", [{"text": "z" * 99}]))
    values = {"data.train": new, "data.seq_len": 10, "training.epochs": 1, "training.steps": 99}
    values |= {"output.dir": str(tmp_path / "run")}
    train_until(6, settings := api.fork_settings(parent.path, values, step=4))
    steps = log(RunFolder(api.train(settings).run_dir), "step", "tokens")
    assert steps == [(5, 30), (6, 30), (7, 30), (8, 10)]
    with pytest.raises(api.UserError, match=r"checkpoint\.fork_from was"):
        api.train(api.fork_settings(parent.path, values, step=8))


def test_a_budget_of_tokens_holds_over_a_fork_to_another_batch_and_length(tiny, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "z" * 1600}])
    values = KEPT | {"training__steps": 99, "training__tokens": 480, "data__seq_len": 10}
    parent = training.train(tiny(), data, tmp_path / "parent", **values)
    child = fork(parent, tmp_path / "child", data__seq_len=20, training__batch_size=6)
    assert log(parent, "tokens") == [(30,)] * 16 and log(child, "tokens") == [(120,)] * 3


def test_a_planned_change_of_weights_is_no_spike(tmp_path):
    def since(turn):
        source = {"data": "a", "weight": 1, "weight_from": {turn: 2}}
        settings = api.load_settings(None, {"data.mixture.a": source, "recovery.rewinds": 1})
        watch = SpikeWatch(settings, RunFolder(tmp_path), 0)
        for step in range(1, 40):
            watch.observe(
                {"step": step, "targets": 1, "loss": 1 + step % 2 / 99 + 3 * (step >= 30)}
            )
        return watch.since

    assert (since(30), since(99)) == (None, 30)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--step=5", "no checkpoint of step 5. It has 4, 8"),
        ("--step=best", "has no best step"),
        ("", "with that the run is over"),
        ("--step=4 --set=data.skip.4=1", "comes before the fork's first step, 5"),
        ("--step=4 --lora-rank=2", "lora.rank = 0"),
        ("--step=4 --set=optimizer.name=muon", 'optimizer.name = "adamw"'),
    ],
)
def test_a_fork_that_cannot_be_is_refused(parent, tmp_path, capsys, flags, words):
    assert main(["train", f"--fork={parent.path}", f"--out={tmp_path}/run", *flags.split()]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_goes_round_a_batch_that_wrecks_it_and_its_settings_repeat_that(
    tiny, tmp_path, monkeypatch
):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "abc" * 2000}])
    values = {"training__steps": 40, "training__batch_size": 2, "data__seq_len": 16}
    values |= {"optimizer__lr": 0.001, "checkpoint__every": 6, "recovery__rewinds": 2}
    settings, real = training.settings(tiny(), data, tmp_path / "run", **values), Trainer.step
    bad = load_data(settings, training.locate_model(str(tiny()), weights=False)).sampler.indices(24)

    def step(trainer, *arguments):
        metrics = real(trainer, *arguments)
        if trainer.data.sampler.indices(metrics["step"]) == bad:
            with torch.no_grad():
                [*trainer.module.model.trained][-1].mul_(-3)
        return metrics

    monkeypatch.setattr(Trainer, "step", step)
    run = RunFolder(api.train(settings).run_dir)
    (event,) = run.events("rewound")
    assert (event["spike_step"], event["to_step"], event["skip"]) == (25, 18, {"20": 10})
    assert api.load_settings(run.settings_file).data.skip == {20: 10}
    assert [x["step"] for x in run.metrics()] == [*range(1, 41)]
    api.train(api.load_settings(run.settings_file, {"output.dir": str(tmp_path / "again")}))
    assert log(again := RunFolder(tmp_path / "again")) == log(run) and not again.events("rewound")
    assert api.train(settings).steps == 40  # it is finished, and has not changed


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(tiny, tmp_path, monkeypatch):
    losses = {0: 0.1, 2: 3.0, 4: 1.0, 6: 2.0, 8: float("nan"), 10: 1.5}
    monkeypatch.setattr(Sft, "evaluate", lambda _, step: {"loss": losses[step]})
    values = {"training__steps": 10, "training__eval_every": 2, "data__holdout": 0.2}
    values |= {"checkpoint__keep_best": True, "checkpoint__keep": 1, "checkpoint__every": 3}
    settings = training.settings(
        tiny(), write_chats(tmp_path / "a.jsonl"), tmp_path / "run", **values
    )
    train_until(7, settings)
    folder = api.train(settings).run_dir
    assert sorted(int(each.name[5:]) for each in (folder / "checkpoints").iterdir()) == [4, 10]
    assert api.export(folder, tmp_path / "best", step="best").step == 4


def test_a_slow_command_finds_each_checkpoint_and_its_failure_stops_nothing(tiny, tmp_path):
    script = 'sleep 0.3; ls "$PACELINE_CHECKPOINT/manifest.json" && test $PACELINE_STEP != 2'
    values = {"training__steps": 4, "checkpoint__every": 1, "checkpoint__keep": 1}
    data = write_chats(tmp_path / "a.jsonl")
    run = training.train(tiny(), data, tmp_path / "my $run", checkpoint__on_save=script, **values)
    assert [(x["step"], x["status"]) for x in run.events("on_save_ended")] == [
        (1, 0),
        (2, 1),
        (3, 0),
        (4, 0),
    ]
    assert [each.name for each in (run.path / "checkpoints").iterdir()] == ["step-00000004"]


@pytest.mark.slow
def test_a_sharded_run_can_evaluate_its_own_checkpoints(tiny, tmp_path):
    data = str(write_chats(tmp_path / "a.jsonl"))
    command = shlex.join(
        [sys.executable, "-m", "paceline", "eval", "--json", "--precision=fp32", "--data", data]
    )
    command += ' --model "$PACELINE_CHECKPOINT" > "$PACELINE_RUN/found.json"'
    values = {"parallel__layout": "tp=2", "data__eval": data, "checkpoint__on_save": command}
    run = training.train(tiny(), data, tmp_path / "run", **values)
    found = json.loads((run.path / "found.json").read_text())
    assert found["loss"] == pytest.approx(run.metrics()[-1]["eval_loss"], rel=1e-5)
