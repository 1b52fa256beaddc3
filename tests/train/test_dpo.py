import csv
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline import api
from paceline.cli.main import main
from paceline.data.loading.batches import MicroBatch
from paceline.data.loading.example import NO_TARGET, Example
from paceline.spec.run.folder import RunFolder
from tests.support import oracle, stopping, training
from tests.support.examples import chat, write_jsonl
from tests.support.post_training import each_watched, trl_gradients, trl_trainer, watched
from tests.support.ranks import on_ranks

ROWS = [
    {
        "prompt": "Count" + " on" * n + ":",
        "chosen": f" {n}" * (1 + n % 3),
        "rejected": " no" * (1 + n % 4),
    }
    for n in range(6)
]
MODELS = {
    "dense": ("qwen3", {"tie_word_embeddings": True}),
    "windowed": ("mistral", {"sliding_window": 7}),
    "experts": ("mixtral", {"num_local_experts": 4}),
    "fallback": ("olmo", {}),
}


def dpo(model, out, **values):
    data = write_jsonl(out.parent / "pairs.jsonl", ROWS)
    usual = {"training__objective": "dpo", "data__raw_prompts": True, "training__batch_size": 6}
    usual |= {"training__steps": 2, "optimizer__lr": 3e-3, "optimizer__eps": 1e-3}
    usual |= {"health__respond": False}
    return training.settings(model, data, out, **usual | values)


def model_of(tiny, name):
    return tiny(MODELS[name][0], **MODELS[name][1])


@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients_equal_trls(tiny, tmp_path, name):
    model = model_of(tiny, name)
    seen = watched(dpo(model, tmp_path / "run", dpo__beta=0.3, training__micro_batch_tokens=60))
    trainer = trl_trainer("DPO", model, ROWS, tmp_path, beta=0.3)
    trainer.aux_loss_enabled = False
    batch, steps = trainer.data_collator(list(trainer.train_dataset)), seen.folder.metrics()
    for weights, ours, step in zip(seen.weights, seen.gradients, steps, strict=True):
        stored = oracle.as_stored(trainer.model, dict(trainer.model.named_parameters()))
        with torch.no_grad():
            for key, each in stored.items():
                each.copy_(weights[key])
        loss, theirs = trl_gradients(trainer, trainer.model.state_dict(), batch)
        oracle.assert_equal(ours, oracle.as_stored(trainer.model, theirs), 3e-5)
        assert step["loss"] == pytest.approx(loss, abs=1e-5)
    assert step["margin"] == pytest.approx(
        trainer._metrics["train"]["rewards/margins"][-1], abs=1e-4
    )
    assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) and step["loss"] < 0.6


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [
        ["fsdp=2", "cp=2", "tp=2", "pp=2 zero_bubble"],
        ["fsdp=2,cp=2", "tp=2,pp=2 interleaved", "dp=4"],
    ],
)
def test_any_layout_equals_one_process(tiny, tmp_path, cases):
    def settings(name, layout="auto", schedule="auto"):
        values = {"parallel__layout": layout, "parallel__schedule": schedule, "data__holdout": 0.2}
        return dpo(model_of(tiny, "dense"), tmp_path / name, training__batch_size=3, **values)

    expected, jobs = watched(settings("alone")), [settings(x[:9], *x.split()) for x in cases]
    for seen in on_ranks(2 if len(cases) == 4 else 4, each_watched, jobs)[0]:
        for actual, wanted in zip(seen.gradients, expected.gradients, strict=True):
            oracle.assert_equal(actual, wanted, 3e-5)
        for name in ("loss", "margin", "eval_loss"):
            wanted = expected.folder.metrics()[1][name]
            assert seen.folder.metrics()[1][name] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(("name", "rank"), [("dense", 0), ("dense", 2), ("fallback", 0)])
@pytest.mark.parametrize("is_lost", [False, True])
def test_the_reference_is_computed_once_and_outlasts_a_resume(tiny, tmp_path, name, rank, is_lost):
    values = {"training__steps": 5, "training__batch_size": 2, "lora__rank": rank}
    values |= {"data__eval": str(write_jsonl(tmp_path / "held.jsonl", ROWS[:2]))}
    whole, folder = (
        watched(dpo(model_of(tiny, name), tmp_path / "whole", **values)).folder,
        RunFolder(tmp_path / "run"),
    )
    stopping.train_until(2, settings := dpo(model_of(tiny, name), folder.path, **values))
    if is_lost:
        folder.reference_file.write_bytes(folder.reference_file.read_bytes()[:200])
    result = api.train(settings)
    assert len(folder.events("reference_scored")) == 1 + is_lost
    assert stopping.log(folder, "loss") == [
        pytest.approx(x, abs=1e-6) for x in stopping.log(whole, "loss")
    ]
    assert folder.events("evaluated")[0]["loss"] == pytest.approx(math.log(2)) != result.eval_loss


QUESTION, GOOD, BAD = chat("Hi"), chat("Hi", "Yes")[1:], chat("Hi", "No")[1:]
TEMPLATED = ["user:Hi<eos>\nassistant:", "Yes<eos>", "user:Hi<eos>\nassistant:", "No<eos>"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}, TEMPLATED),
        ({"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}, TEMPLATED),
        (
            {
                "prompt": "Hi",
                "chosen": QUESTION + GOOD,
                "rejected": QUESTION + BAD,
                "messages": QUESTION + GOOD,
            },
            TEMPLATED,
        ),
        ({"question": "Hi", "chosen": "Yes", "rejected": "No"}, TEMPLATED),
        (
            {"chosen": "It is blue.", "rejected": "It is red."},
            ["It is", " blue.<eos>", "It is", " red.<eos>"],
        ),
        (
            {"chosen": chat("a", "b", "Hi", "Yes"), "rejected": chat("a", "b", "Hi", "No")},
            [x if x.endswith(">") else "user:a<eos>\nassistant:b<eos>\n" + x for x in TEMPLATED],
        ),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_trls_formats_give_exactly_the_two_replies_as_targets(
    tiny, tmp_path, row, expected, suffix
):
    rows, path = (
        [row, row | {"rejected": row["chosen"]}, row | {"chosen": None}],
        tmp_path / f"a.{suffix}",
    )
    write_jsonl(path, rows)
    if suffix == "csv":
        with path.open("w") as file:
            cells = [
                [json.dumps(x) if isinstance(x, list) else x for x in r.values()] for r in rows
            ]
            csv.writer(file).writerows([list(row), *cells])
    preview = api.preview(training.settings(tiny(), path, training__objective="dpo"))
    texts = [
        x.text for x in preview.samples[0] if x.text.strip() not in ("", "Chosen:", "Rejected:")
    ]
    assert (
        texts == expected and [x.text for x in preview.samples[0] if x.is_target] == expected[1::2]
    )
    assert (preview.examples, preview.empty_rows) == (1, 1) and "the same: 1" in str(
        preview.notices
    )


def test_each_objective_names_the_data_that_is_for_the_other(tiny, tmp_path, capsys):
    flags = ["train", f"--model={tiny()}", "--dry-run"]
    pairs, chats = (
        write_jsonl(tmp_path / "a.jsonl", ROWS),
        write_jsonl(tmp_path / "b.jsonl", [{"text": "a"}]),
    )
    assert main([*flags, f"--data={pairs}"]) == 2 and "--objective dpo" in capsys.readouterr().err
    assert main([*flags, f"--data={chats}", "--objective=dpo"]) == 2
    assert "b.jsonl:1: the columns here (text) are not chosen" in capsys.readouterr().err


@st.composite
def alternatives(draw):
    start, documents = draw(st.lists(st.integers(0, 1), max_size=5)), []
    for _ in range(draw(st.integers(1, 4))):
        tokens = start + draw(st.lists(st.integers(0, 1), min_size=1, max_size=5))
        targets = draw(st.sets(st.integers(0, len(tokens) - 1), min_size=1))
        documents.append((tokens, [n if n in targets else NO_TARGET for n in range(len(tokens))]))
    tokens, labels = (np.concatenate(each) for each in zip(*documents, strict=True))
    return Example(tokens, labels, [len(each) for each, _ in documents])


def contexts(batch):
    """For each target, its id and all the tokens that it is predicted from."""
    parts, found = np.split(batch.tokens, np.cumsum(batch.lengths)), []
    for number, part in enumerate(parts[:-1]):
        before = parts[batch.prefixes[number]].tolist() if number in batch.prefixes else []
        found += [before + part[: n + 1].tolist() for n in range(len(part))]
    return [(found[row], x) for row, x in zip(batch.target_rows, batch.target_ids, strict=True)]


@given(st.lists(alternatives(), max_size=3))
def test_forking_changes_no_targets_context(examples):
    forked = MicroBatch.pack([each.with_shared_prefix() for each in examples], multiple=4)
    assert contexts(forked) == contexts(MicroBatch.pack(examples))
