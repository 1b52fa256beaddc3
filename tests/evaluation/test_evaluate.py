import json
import math

import pytest
import torch

from paceline import api
from paceline.cli.main import main
from tests.support import oracle, training
from tests.support.examples import write_jsonl

ROWS = [
    {"input_ids": [*range(n, 3 * n + 5)], "labels": [-100, -100, *range(n + 2, 3 * n + 5)]}
    for n in range(11)
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("eval") / "rows.jsonl", ROWS)


def by_transformers(folder, rows=ROWS):
    model, counts = oracle.load(folder), [len(each["labels"]) - 2 for each in rows]
    losses = [model(**{k: torch.tensor([x]) for k, x in row.items()}).loss.item() for row in rows]
    return pytest.approx(
        sum(a * b for a, b in zip(losses, counts, strict=True)) / sum(counts), rel=1e-5
    )


def evaluate(model, data, step=None, **values):
    return api.evaluate(training.settings(model, data, **values), step=step)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_models_loss_is_that_of_transformers(tiny, data, capsys, family):
    assert (
        main(["eval", f"--model={tiny(family)}", f"--data={data}", "--precision=fp32", "--json"])
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    assert found["loss"] == by_transformers(tiny(family)) and found["examples"] == 11
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "layout"),
    [(0, "dp=1"), (4, "dp=1"), (0, "fsdp=2"), (4, "tp=2,pp=2")],
)
def test_a_run_its_checkpoint_and_its_result_agree_with_their_exports(
    tiny, data, tmp_path, rank, layout
):
    values = {
        "training__steps": 4,
        "checkpoint__every": 2,
        "optimizer__lr": 0.01,
        "lora__rank": rank,
    }
    run = training.train(tiny(), data, tmp_path / "run", **values)
    early, late = (
        by_transformers(api.export(run.path, tmp_path / str(n), merge=bool(rank), step=n).model_dir)
        for n in (2, 4)
    )
    assert evaluate(run.path, data, 2, parallel__layout=layout).loss == early
    assert evaluate(run.model_dir, data, parallel__layout=layout).loss == late
    assert evaluate(run.path / "checkpoints/step-00000002", data).loss == early
    assert evaluate(run.path, data).loss == late != early.expected


def test_a_run_is_judged_on_the_targets_that_it_was_trained_on(tiny, tmp_path):
    turns = [{"role": role, "content": "abc"} for role in ("user", "assistant") * 2]
    chats = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}])
    run = training.train(tiny(), chats, tmp_path / "run", data__turns="last")
    assert evaluate(run.path, chats).targets == evaluate(tiny(), chats).targets / 2


@pytest.mark.slow
def test_each_source_of_a_mixture_has_its_loss_in_training_too(tiny, tmp_path):
    parts = {"a": ROWS[:4], "b": ROWS[4:8]}
    sources = {
        x: {"data": str(write_jsonl(tmp_path / f"{x}.jsonl", parts[x])), "weight": 1} for x in parts
    }
    values = {"data__train": (), "data__mixture": sources, "training__steps": 1}
    expected = {name: by_transformers(tiny(), rows) for name, rows in parts.items()}
    assert evaluate(tiny(), "", **values).sources == expected
    (step,) = training.train(
        tiny(), "", tmp_path / "run", parallel__layout="tp=2", **values
    ).metrics()
    assert {name: step[f"loss_{name}"] for name in parts} == expected
