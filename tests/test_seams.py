"""One command's result means the same to the next, or the user is told."""

import shutil

import pytest

from paceline import api
from paceline.cli.main import main
from tests.support import training
from tests.support.examples import chat, write_chats, write_jsonl
from tests.support.post_training import prompt_rows
from tests.support.stopping import train_until


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """`whole` and an adapter on it; `bare` has no checkpoints."""
    folder = tmp_path_factory.mktemp("seams")
    data, usual = write_chats(folder / "chats.jsonl"), {"training__steps": 2}
    training.train(tiny(), data, folder / "whole", **usual)
    training.train(folder / "whole", data, folder / "adapter", **usual, lora__rank=2)
    training.train(tiny(), data, folder / "bare", **usual, checkpoint__every=0)
    return folder


@pytest.fixture
def paceline(runs, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of `runs`, and gives what it said on stderr."""
    monkeypatch.chdir(shutil.copytree(runs, tmp_path / "copy"))

    def run(line, status=0):
        found, said = main(line.split()), capsys.readouterr().err
        assert found == status, said
        return said

    return run


@pytest.mark.parametrize(
    ("line", "way_out"),
    [
        ("generate --model whole/checkpoints/step-00000002 Hi", "`paceline export` makes a model"),
        ("train --model adapter --data chats.jsonl --out new --lora-rank 1", "Drop that"),
        ("plan --model adapter --lora-rank 1", "Drop that"),
        ("export bare --out new", "Its result is bare/model"),
        ("train --fork whole --lora-rank 2 --steps 3 --out new", "--model"),
    ],
)
def test_a_refusal_names_the_command_that_would_do(paceline, line, way_out):
    assert way_out in paceline(line, status=2)


def test_an_adapter_is_not_put_on_a_base_that_has_changed_or_gone(paceline):
    paceline("train --model whole --data chats.jsonl --steps 2 --lora-rank 2 --out own")
    paceline("train whole/run.toml --steps 3 --accept-changes")
    for line in ("generate --model own Hi", "eval --model own/model --data chats.jsonl"):
        assert "not those that the adapter was trained on" in paceline(line, status=2)
    with api.Engine("whole") as engine, pytest.raises(api.UserError, match="was trained on"):
        engine.add_adapter("asked for", "own")

    shutil.move("whole", "moved")
    assert "--merge --model" in paceline("eval --model own --data chats.jsonl", status=2)


def test_an_adapter_whose_run_has_gone_on_still_knows_its_base(paceline):
    paceline("train --model whole --data chats.jsonl --steps 2 --lora-rank 2 --out own")
    train_until(4, api.load_settings("own/run.toml", {"training.steps": 9}), accept_changes=True)
    paceline("generate --model own --max-tokens 1 Hi")
    paceline("train whole/run.toml --steps 3 --accept-changes")
    assert "adapter was trained on" in paceline("generate --model own Hi", status=2)


def test_a_result_that_its_run_has_gone_on_from_is_called_old(paceline):
    assert not paceline("generate --model whole --max-tokens 1 Hi").count("gone on")
    longer = api.load_settings("whole/run.toml", {"training.steps": 9})
    train_until(4, longer, accept_changes=True)
    assert paceline("generate --model whole --max-tokens 1 Hi").count("gone on since step 2") == 1


@pytest.mark.parametrize("change", ["--steps 1", "--lr 0.5"])
def test_a_finished_run_keeps_its_settings_if_no_step_would_follow_new_ones(paceline, change):
    before = api.load_settings("whole/run.toml")
    assert "--fork" in paceline(f"train whole/run.toml {change} --accept-changes", status=2)
    assert api.load_settings("whole/run.toml") == before
    paceline("train whole/run.toml --set output.dtype=bf16 --accept-changes")


def test_another_runs_checkpoints_are_named_as_the_cause(paceline):
    line = "train bare/run.toml --save-every 1 --set checkpoint.dir=store"
    paceline(f"{line} --out first")
    assert "another checkpoint.dir" in paceline(f"{line} --lr 0.5 --out second", status=2)


def test_a_fork_into_dpo_says_which_model_its_reference_is(paceline, tiny, tmp_path):
    pairs = [{"chosen": chat("A", "B"), "rejected": chat("A", "C")}]
    line = f"--objective dpo --data {write_jsonl(tmp_path / 'pairs.jsonl', pairs)}"
    assert f"reference is {tiny()}" in paceline(f"train --fork whole {line} --steps 3 --out dpo")
    assert "reference is" not in paceline("train --fork dpo --steps 4 --out longer")


def test_eval_takes_the_examples_that_a_run_file_holds_out(tiny, runs, tmp_path):
    values = {"training__steps": 1, "training__batch_size": 2, "data__holdout": 0.3}
    run = training.train(tiny(), runs / "chats.jsonl", tmp_path / "run", **values)
    found = api.evaluate(api.load_settings(run.settings_file, {"model.name": str(run.path)}))
    assert found.loss == pytest.approx(run.metrics()[-1]["eval_loss"], rel=1e-6)


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize("prompts", [None, 3])
def test_a_plan_for_rl_counts_completions_and_writes_prompts(tiny, tmp_path, has_data, prompts):
    values = {"model.name": str(tiny()), "training.objective": "grpo", "rl.group_size": 4}
    values |= {"training.batch_size": prompts, "training.steps": 2}
    if has_data:
        values["data.train"] = str(write_jsonl(tmp_path / "prompts.jsonl", prompt_rows()))
    report = api.plan(settings := api.load_settings(None, values))
    assert report.batch_size == 4 * (prompts or 8)
    assert api.planned_settings(settings, report).training.batch_size == (prompts or 8)
