import io
import json

import pytest

from paceline import api
from paceline.cli.main import main
from paceline.spec.terminal import printable
from tests.support.generation import engine_for

GREEDY = api.Sampling(max_tokens=6, temperature=0)


@pytest.fixture
def generate(tiny, capsys):
    def run(*flags, status=0):
        assert (
            main(["generate", f"--model={tiny()}", "--precision=fp32", "--max-tokens=6", *flags])
            == status
        )
        return capsys.readouterr()[bool(status)]

    return run


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(texts)]


def test_one_prompt_and_a_chat_that_remembers(tiny, generate, monkeypatch):
    engine = engine_for(tiny())
    (first,), (raw,) = engine.generate([said("Hi"), "Hi"], GREEDY)
    (second,) = engine.generate([said("Hi", first.text, "And?")], GREEDY)[0]
    assert generate("Hi") == printable(first.text) + "\n"
    assert json.loads(generate("Hi", "--raw", "--json"))["tokens"] == raw.tokens
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nAnd?\n"))
    rows = map(json.loads, generate("--chat", "--json").splitlines())
    assert [each["tokens"] for each in rows] == [first.tokens, second.tokens]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffOne, é\r\n\r\nTwo\r\n"),
        ("a.csv", 'id;Prompt;answer\r\n1;"One, é";x\r\n2;Two;y\r\n'),
        ("a.jsonl", json.dumps({"messages": said("One, é", "No")}) + '\n{"question": "Two"}\n'),
        ("a.json", json.dumps(["One, é", said("Two")])),
    ],
)
def test_a_file_of_prompts_in_any_form_is_answered_in_order(tiny, generate, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    rows = [
        *map(
            json.loads,
            generate(f"--file={tmp_path / name}", "--json", "--max-batch=1").splitlines(),
        )
    ]
    expected = engine_for(tiny()).generate([said("One, é"), said("Two")], GREEDY)
    assert [each["tokens"] for each in rows] == [each.tokens for (each,) in expected]


def test_a_bad_row_is_named_before_any_is_answered(generate, tmp_path):
    (path := tmp_path / "a.txt").write_text("Fine\n" + "long " * 99)
    assert f"{path}:2: The prompt has" in generate(f"--file={path}", status=2)
