"""Exactly which tokens are trained on."""

import json

import pytest

from paceline import api
from paceline.data.loading.batches import MicroBatch
from paceline.data.loading.example import NO_TARGET
from paceline.spec.errors import UserError
from tests.support.examples import chat, write_jsonl
from tests.support.models import EOS, TEMPLATE, save_tokenizer
from tests.support.training import settings


def targets(example):
    return example.labels[example.labels != NO_TARGET].tolist()


def test_the_first_token_of_the_answer_is_predicted_at_the_last_of_the_prompt(read, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "abc", "completion": "de"}] * 2)
    batch = MicroBatch.pack(list(read(path, data__raw_prompts=True)))
    assert batch.tokens.tolist() == [*b"abcde", EOS] * 2
    assert batch.target_rows.tolist() == [2, 3, 4, 8, 9, 10]
    assert batch.target_ids.tolist() == [*b"de", EOS] * 2


def test_each_reply_and_its_terminator_are_the_only_targets(read, tmp_path):
    messages = [{"role": "system", "content": "B"}, *chat("assistant:B", "B", "D<eos>", "D")]
    (example,) = read(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}]))
    assert targets(example) == [*b"B", EOS, *b"D", EOS]
    before = [example.tokens[row] for row, label in enumerate(example.labels) if label != NO_TARGET]
    assert before == [*b":B:D"]


def test_a_reply_that_is_the_number_zero_is_learned(read, tmp_path):
    (example,) = read(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("1-1", 0)}]))
    assert targets(example) == [*b"0", EOS]


def test_filler_is_never_a_target(read, tmp_path):
    (example,) = read(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}]))
    batch = MicroBatch.pack([example], multiple=16)
    assert len(batch.tokens) == sum(batch.lengths) == 32 and batch.target_ids.tolist() == [
        *b"a",
        EOS,
    ]


def test_a_chat_and_plain_text_each_get_one_bos(read, model, tmp_path):
    from transformers import AutoTokenizer

    save_tokenizer(model, "{{ bos_token }}" + TEMPLATE, ("<eos>", "<bos>"), bos="<bos>")
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}, {"text": "t"}])
    conversation, text = read(path)
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(chat("q", "a"))["input_ids"]
    assert conversation.tokens.tolist() == expected and expected.count(257) == 1
    assert text.tokens.tolist() == [257, *b"t", EOS]


def test_rows_that_are_cut_or_left_out_are_counted(model, tmp_path):
    chats = [chat("q", "a"), chat("q" * 200, "a"), chat("q", "a" * 200), chat("q", " "), chat("q")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": each} for each in chats])
    cut = api.preview(settings(model, path, data__seq_len=64))
    assert (cut.rows, cut.examples, cut.too_long_rows, cut.cut_rows, cut.empty_rows) == (
        5,
        2,
        1,
        1,
        2,
    )
    assert all(f"a.jsonl:{n})" in each for n, each in zip((4, 2, 3), cut.notices, strict=True))
    dropped = api.preview(settings(model, path, data__seq_len=64, data__long_rows="drop"))
    assert (dropped.examples, dropped.too_long_rows, dropped.cut_rows) == (1, 2, 0)


def test_data_whose_answers_are_all_past_the_limit_is_refused(read, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q" * 200, "a")}])
    with pytest.raises(UserError, match=r"nothing to train on.*longer than --seq-len 64: 1"):
        read(path, data__seq_len=64)


def test_real_chats_give_their_replies_under_the_real_tokenizer(smollm, shared):
    path = shared / "text/chat.jsonl"
    preview = api.preview(settings(smollm(weights=False).folder, path, data__seq_len=8192), 1000)
    replies = [
        json.loads(line)["messages"][-1]["content"] for line in path.read_text().splitlines()
    ]
    learned = [
        "".join(each.text for each in sample if each.is_target) for sample in preview.samples
    ]
    # A reply that starts with space shares its first token with the header's line end.
    assert [each.lstrip() for each in learned] == [f"{each}<|im_end|>".lstrip() for each in replies]
