"""New tokens, other positions and one's own template, as transformers and PEFT find them."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from paceline import api
from tests.support import oracle, training
from tests.support.examples import chat, write_chats, write_jsonl
from tests.support.stopping import log, train_until

NEW = {"model__new_tokens": ["<yes>", "<|no|>"]}


@pytest.fixture
def chats(tmp_path):
    rows = [{"messages": chat(f"Q{n}", "<yes><|no|>")} for n in range(8)]
    return write_jsonl(tmp_path / "chats.jsonl", rows)


def answer(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    given = tokenizer.apply_chat_template(
        chat("Q3"), add_generation_prompt=True, return_tensors="pt"
    )
    return tokenizer.convert_ids_to_tokens(model.generate(**given, max_new_tokens=3)[0, -3:])


@pytest.mark.slow
@pytest.mark.parametrize("config", [{}, {"tie_word_embeddings": True}, {"vocab_size": 300}])
def test_lora_learns_a_new_token_and_peft_generates_it(tiny, chats, tmp_path, config):
    from peft import AutoPeftModelForCausalLM

    base, values = tiny(**config), {"lora__rank": 4, "optimizer__lr": 0.02, "training__steps": 30}
    run = training.train(base, chats, tmp_path / "run", **NEW, **values)
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.model_dir)
    assert answer(adapted, run.model_dir) == ["<yes>", "<|no|>", "<eos>"]

    merged = oracle.load(api.export(run.path, tmp_path / "merged", merge=True).model_dir)
    tokens = torch.tensor([[1, 257, 2, 258, 3]])
    torch.testing.assert_close(
        merged(tokens).logits.float(), adapted(tokens).logits, atol=1e-4, rtol=0
    )
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(each, table)().weight for each in (oracle.load(base), merged))
        assert new[:257].equal(old[:257]) and new[259:].equal(old[259:])
    api.export(run.path, tmp_path / "adapter")
    configs = [
        (x / "adapter_config.json").read_text() for x in (run.model_dir, tmp_path / "adapter")
    ]
    assert configs[0] == configs[1]


def test_the_new_rows_get_the_gradients_of_the_whole_tables(tiny, chats, tmp_path):
    values = {"training__steps": 1, "optimizer__lr": 1.0, "optimizer__eps": 1e3, **NEW}
    values |= {"optimizer__weight_decay": 0, "optimizer__clip_norm": 0}
    still = training.train(tiny(), chats, tmp_path / "still", **values | {"optimizer__lr": 0})
    whole = training.train(tiny(), chats, tmp_path / "whole", **values)
    lora = training.train(
        tiny(), chats, tmp_path / "lora", lora__rank=2, lora__merge=True, **values
    )
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old = oracle.load(tiny()).state_dict()[name]
        first, by_whole, by_lora = (
            oracle.load(x.model_dir).state_dict()[name] for x in (still, whole, lora)
        )
        torch.testing.assert_close(first[257], old[[*b"<yes>"]].mean(0), atol=1e-7, rtol=0)
        moves = [(each - first)[257:] for each in (by_whole, by_lora)]
        assert (moves[0] - moves[1]).norm() < 1e-2 * moves[0].norm()


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "is_tied"), [("fsdp=2,tp=2", False), ("tp=2,pp=2", True)])
def test_new_rows_train_and_resume_alike_in_any_layout(tiny, chats, tmp_path, layout, is_tied):
    model, values = (
        tiny(tie_word_embeddings=is_tied),
        {"lora__rank": 2, "training__steps": 5, **NEW},
    )
    values |= {"optimizer__lr": 0.01, "optimizer__eps": 1e-3}
    alone = training.train(model, chats, tmp_path / "alone", **values)
    train_until(2, training.settings(model, chats, tmp_path / "run", **values))
    spread = training.train(model, chats, tmp_path / "run", parallel__layout=layout, **values)
    assert sum(log(spread), ()) == pytest.approx(sum(log(alone), ()), rel=1e-4)


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "yarn", "factor": 4}, 1024),
        ({"rope_theta": 1e6}, 300),
        ({"type": "linear", "factor": 2}, 512),
    ],
)
def test_other_positions_are_trained_with_and_exported(tiny, tmp_path, rope, context):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "abcdefg" * 42}])
    values = {"data__seq_len": 300, "optimizer__lr": 0}
    plain = training.train(tiny(), data, tmp_path / "plain", **values)
    run = training.train(tiny(), data, tmp_path / "run", model__rope=rope, **values)
    model, tokens = oracle.load(run.model_dir), torch.tensor([[*b"abcdefg" * 42, 256]])
    assert model.config.max_position_embeddings == context
    expected = pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-5)
    assert run.metrics()[0]["loss"] == expected != plain.metrics()[0]["loss"]


def test_a_template_and_its_arguments_are_trained_with_and_exported(tiny, tmp_path):
    source = "{% for m in messages %}{{ sign }}{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    source += "{% if add_generation_prompt %}{{ sign }}assistant>{% endif %}"
    (file := tmp_path / "own.jinja").write_text(source, encoding="utf-8-sig")
    values = {"model__chat_template": str(file), "model__template_args__sign": "it's\n"}
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}])
    (sample,) = api.preview(training.settings(tiny(), data, **values)).samples
    assert [each.text for each in sample] == ["it's\nuser>q<eos>it's\nassistant>", "a<eos>"]
    tokenizer = AutoTokenizer.from_pretrained(
        training.train(tiny(), data, tmp_path / "run", **values).model_dir
    )
    assert tokenizer.apply_chat_template(chat("q"), tokenize=False) == "it's\nuser>q<eos>"
    assert tokenizer.apply_chat_template(chat("q"), tokenize=False, sign="!") == "!user>q<eos>"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"model__new_tokens": "<eos>"}, "is a token already"),
        ({"model__new_tokens": " "}, "is blank"),
        ({"model__template_args": {"thinking": True}}, "does not use"),
        ({"model__chat_template": "missing.jinja"}, "cannot be read"),
        ({"model__rope": {"rope_type": "yarm"}}, "Did you mean yarn"),
        ({"model__rope": {"rope_type": "linear", "factor": "x"}}, "factor above 0"),
        ({"model__rope": {"rope_theta": 1e6}, "lora__rank": 2}, "lora.merge=true"),
    ],
)
def test_a_change_that_cannot_work_is_refused(tiny, tmp_path, values, words):
    with pytest.raises(api.UserError, match=words):
        training.train(tiny(), write_chats(tmp_path / "a.jsonl"), tmp_path / "run", **values)
    assert not (tmp_path / "run").exists()


def test_the_real_tokenizer_carries_a_new_token(smollm, chats, tmp_path):
    from paceline.data.tokenization.changed_model import open_model

    source = open_model(training.settings(smollm(weights=False).name, chats, **NEW), weights=False)
    assert AutoTokenizer.from_pretrained(source.folder).encode("a<yes><|no|>")[1:] == [49152, 49153]
    assert json.loads((source.folder / "config.json").read_text())["vocab_size"] == 49154
