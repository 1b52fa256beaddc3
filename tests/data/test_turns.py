"""The exact targets of a chat with tools and reasoning, under each family's stock template."""

import re

import pytest

from paceline.data.example import NO_TARGET
from paceline.data.tokenizer import Tokenizer
from paceline.spec.source import locate_model
from tests.data.test_templates import CALL, FOLDER, TOOLS
from tests.support.examples import chat, write_jsonl
from tests.support.models import save_tokenizer

MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": None, "reasoning_content": "R1", "tool_calls": [CALL]},
    {"role": "tool", "content": "RESULT", "name": "add", "tool_call_id": CALL["id"]},
    {"role": "assistant", "content": "A1", "reasoning_content": "R2"},
    {"role": "user", "content": "Q2"},
    {"role": "assistant", "content": "A2", "reasoning_content": "R3"},
]
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 71}}\n</tool_call><|im_end|>'
GEMMA_CALL = "<|tool_call>call:add{a:71}<tool_call|><|tool_response>"
LLAMA = ['{"name": "add", "parameters": {"a": 71}}<|eot_id|>', "A1<|eot_id|>", "A2<|eot_id|>"]
QWEN = [QWEN_CALL, "A1<|im_end|>", "A2<|im_end|>"]
THINKING = [f"<think>\nR{n}\n</think>\n\n{reply}" for n, reply in enumerate(QWEN, 1)]
MISTRAL = ['[TOOL_CALLS]add[ARGS]{"a": 71}<eos>', "A1<eos>", "A2<eos>"]
MISTRAL = [f"[THINK]R{n}[/THINK]{reply}" for n, reply in enumerate(MISTRAL, 1)]
GEMMA = [GEMMA_CALL, "A1<turn|>", "A2<turn|>"]
# The replies in the whole chat, and each as the last.
REPLIES = {
    "llama3_1": (LLAMA, LLAMA),
    "qwen2_5": (QWEN, QWEN),
    "qwen3": ([*QWEN[:2], THINKING[2]], THINKING),
    "mistral_medium_3_5": (MISTRAL, MISTRAL),
    "gemma4": (GEMMA, [f"<|channel>thought\nR1\n<channel|>{GEMMA_CALL}", *GEMMA[1:]]),
}


@pytest.fixture
def learned(model, read, tmp_path):
    """Each example's targets, with a function from text to ids."""

    def targets(name, messages, tools=None, **values):
        template = (FOLDER / f"{name}.jinja").read_text()
        marks = re.findall(
            r"<\|\w+\|?>|<\w+\|>|</?(?:think|tool_call|\w+_of_turn)>|\[/?[A-Z_]+]", template
        )
        save_tokenizer(model, template, ("<eos>", "<bos>", *sorted({*marks})), "<bos>")
        corpus = read(
            write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": tools}]), **values
        )
        backend = Tokenizer(locate_model(str(model), weights=False)).backend
        found = [each.labels[each.labels != NO_TARGET].tolist() for each in corpus]
        return found, lambda text: backend.encode(text, add_special_tokens=False).ids

    return targets


@pytest.mark.parametrize("turns", ["all", "last", "each"])
@pytest.mark.parametrize("name", REPLIES)
def test_the_targets_are_exactly_the_chosen_replies(learned, name, turns):
    whole, apart = REPLIES[name]
    expected = {"all": ["".join(whole)], "last": apart[-1:], "each": apart}[turns]
    found, ids = learned(name, MESSAGES, TOOLS, data__turns=turns)
    assert found == [*map(ids, expected)]


@pytest.mark.parametrize(
    ("name", "reply"), [("mistral", " {}<eos>"), ("gemma3", "{}<end_of_turn>")]
)
def test_a_reply_that_is_flagged_is_passed_over_under_templates_without_tools(learned, name, reply):
    messages = chat("Q1", "A1", "Q2", "A2", "Q3", "A3")
    messages[-1]["train"] = False
    for turns, answers in {"last": ["A2"], "each": ["A1", "A2"]}.items():
        found, ids = learned(name, messages, data__turns=turns)
        assert found == [ids(reply.format(each)) for each in answers]


def test_without_thinking_the_empty_thought_is_the_prompts_and_not_a_target(learned):
    values = {"model__template_args": {"enable_thinking": False}, "data__turns": "each"}
    found, ids = learned("qwen3", chat("Q1", "A1", "Q2", "A2"), **values)
    assert found == [ids("A1<|im_end|>"), ids("A2<|im_end|>")]
