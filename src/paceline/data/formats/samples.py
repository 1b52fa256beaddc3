"""Make samples from a row of any shape: a chat, a raw pair or text; two of them; or a question."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from paceline.data.formats.cells import (
    Cell,
    as_list,
    as_object,
    as_text,
    is_blank,
    is_switch,
    parsed,
)
from paceline.data.formats.columns import Columns, is_within, normalise, null_column
from paceline.data.formats.messages import (
    Message,
    Turn,
    read_tools,
    read_turns,
    structured,
    structured_side,
)
from paceline.data.formats.unused import refusal, require_harmless
from paceline.spec.errors import UserError
from paceline.spec.settings.sections import Role

_LEAST_SHARED_CHARS = 4


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[Any] | None = None
    template_args: dict[str, Any] = field(default_factory=dict)

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]

    @property
    def replies(self) -> list[int]:
        """The numbers of the messages to learn."""
        return [number for number, turn in enumerate(self.turns) if turn.is_learned]

    def ending_with(self, replies: Collection[int]) -> "Chat":
        """Only these are learned, and the last is laid out as when the model would write it."""
        turns = enumerate(self.turns[: max(replies) + 1])
        return replace(self, turns=[x._replace(is_learned=n in replies) for n, x in turns])


@dataclass(frozen=True)
class RawPair:
    prompt: str
    completion: str


Sample = Chat | RawPair | str


@dataclass(frozen=True)
class Question:
    chat: Chat
    reply: str
    """The row's own, if it has one."""
    is_text: bool
    """Whether the row gives the prompt as plain text, and not as a chat."""


def to_sample(row: Columns, raw: bool) -> Sample | None:
    """The row's sample, or None if it holds nothing to learn.

    With `raw`, a plain prompt and completion are kept as they are, and not made into a chat.
    """
    if not row.values:
        return None
    if "text" in row.values:
        text = as_text(row.values["text"], row.names["text"])
        return text if text.strip() else None
    if "messages" not in row.values:
        return _answered(row, _prompt(row), _cell(row, "completion"), raw, learns_history=True)
    turns, reply = _turns(row, "messages"), _cell(row, "completion")
    if turns and turns[-1].message["role"] == "assistant":
        if not is_within(
            reply, [x.message for x in turns] if isinstance(reply, list) else turns[-1].message
        ):
            raise refusal([row.names["completion"]], "column", "The chat has its reply already.")
    elif turns and not is_blank(reply):
        turns += _as_turns(row, reply, "assistant")
    asked = [each.message["content"] for each in turns if each.message["role"] != "assistant"]
    if asked and all(map(is_blank, asked)):
        return None
    return chat if (chat := _chat(row, turns)) and chat.replies else None


def to_pair(row: Columns, raw: bool) -> list[Chat | RawPair] | None:
    """The chosen and the rejected sample, or None if a side is empty."""
    if "rejected" not in row.values:
        return None
    if "chosen" not in row.values and null_column(row, "chosen"):
        return None
    row = _without_openai_wrapper(row)
    prompt = _turns(row, "messages") if "messages" in row.values else _prompt(row)
    chosen = _cell(row, "chosen" if "chosen" in row.values else "completion")
    if not row.values.keys() & {"chosen", "completion"}:  # the chat's own last reply
        chosen = _cell(row, "messages")
    sides = [chosen, _cell(row, "rejected")]
    if any(map(is_blank, sides)):
        return None
    if not any(isinstance(each, list) for each in (prompt, *sides)):
        if "prompt" not in row.values:
            if name := null_column(row, "prompt"):
                raise UserError(f"this pair's {name} is null. Fill it in, or delete the row.")
            return _after_common_start(row, sides)
    elif isinstance(prompt, list) and prompt and prompt[-1].message["role"] == "assistant":
        return _two_chats(row, _before_own_reply(row, prompt, sides), sides)
    elif any(isinstance(each, list) for each in sides):
        return _two_chats(row, prompt, sides)
    if is_blank(prompt):
        raise _no_prompt(row)
    samples = [_answered(row, prompt, side, raw, learns_history=False) for side in sides]
    return [each for each in samples if each] if all(samples) else None


def to_question(row: Columns) -> Question | None:
    """A chat to answer, or None if the row asks nothing."""
    prompt = _turns(row, "messages") if "messages" in row.values else _prompt(row)
    if is_blank(prompt):
        return None
    history = _turns(row, "history")
    turns, reply = [*history, *_as_turns(row, prompt, "user")], _cell(row, "completion")
    if isinstance(reply, list) and all(isinstance(each, dict) for each in reply):
        reply = "".join(x.message["content"] for x in read_turns(reply, row.ignored)[-1:])
    if "prompt" in row.values and turns[-1].message["role"] == "assistant":
        raise UserError(
            "its prompt ends with the start of a reply, and a model is asked only for whole ones. "
            "If that is the row's own reply, name the column messages."
        )
    while turns and turns[-1].message["role"] == "assistant":
        reply = turns.pop().message["content"]
    reply = json.dumps(reply, default=str) if isinstance(reply, dict | list) else reply
    is_text = isinstance(prompt, str) and not history
    return (
        Question(chat, as_text(reply, "the answer"), is_text)
        if (chat := _chat(row, turns))
        else None
    )


def _cell(row: Columns, role: Role) -> Any:
    value, name = row.values.get(role), row.names.get(role, role)
    if role in ("chosen", "rejected"):
        return structured_side(value, name)
    # Beside a prompt that is a chat in text, the reply is written alike.
    is_like_prompt = role == "completion" and isinstance(row.values.get("prompt"), str)
    if is_like_prompt and isinstance(value, str) and isinstance(_cell(row, "prompt"), list):
        value = Cell(value)
    return structured(value, name, is_reply=role == "completion")


def _turns(row: Columns, role: Role) -> list[Turn]:
    return read_turns(as_list(_cell(row, role), row.names.get(role, role)), row.ignored)


def _as_turns(row: Columns, value: Any, role: str) -> list[Turn]:
    """Text as one message of this role."""
    if not isinstance(value, list):
        return read_turns([{"role": role, "content": value}])
    return value if value and isinstance(value[0], Turn) else read_turns(value, row.ignored)


def _prompt(row: Columns) -> str | list[Turn]:
    prompt, extra = _cell(row, "prompt"), row.values.get("input")
    if isinstance(prompt, list):
        if not is_within(extra, prompt):
            raise refusal([row.names["input"]], "column", "The prompt is a chat.")
        return read_turns(prompt, row.ignored)
    lines = [as_text(each, "input") for each in (extra if isinstance(extra, list) else [extra])]
    parts = as_text(prompt, row.names.get("prompt", "prompt")), "\n".join(lines)
    return "\n\n".join(part for part in parts if part.strip())


def _answered(
    row: Columns, prompt: str | list[Turn], reply: Any, raw: bool, learns_history: bool
) -> Chat | RawPair | None:
    if not isinstance(reply, list):
        reply = as_text(reply, row.names.get("completion", "a reply"))
    if is_blank(reply) or (is_blank(prompt) and isinstance(reply, str)):
        return None
    need_a_chat = (row.values.get(x) for x in ("history", "reasoning", "tools", "template_args"))
    if (
        raw
        and isinstance(prompt, str)
        and isinstance(reply, str)
        and all(map(is_blank, need_a_chat))
    ):
        system = as_text(row.values.get("system"), "system")
        return RawPair(f"{system}\n\n{prompt}" if system.strip() else prompt, reply)
    if not is_blank(reasoning := row.values.get("reasoning")):
        if isinstance(reply, list) or is_switch(reasoning):
            raise refusal([row.names["reasoning"]], "column")
        reply = [{"role": "assistant", "content": reply, "reasoning_content": reasoning}]
    history, asked = (
        _turns(row, "history"),
        [] if is_blank(prompt) else _as_turns(row, prompt, "user"),
    )
    history = history if learns_history else _given(history)
    chat = _chat(row, [*history, *_given(asked), *_as_turns(row, reply, "assistant")])
    return chat if chat and chat.replies else None


def _given(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(is_learned=False) for turn in turns]


def _chat(row: Columns, turns: list[Turn]) -> Chat | None:
    if not turns:
        return None
    system, first = as_text(row.values.get("system"), "system"), turns[0].message
    if system.strip() and first["role"] != "system":
        turns = [*_as_turns(row, system, "system"), *turns]
    elif system.strip() not in ("", first["content"].strip()):
        raise refusal([row.names["system"]], "column", "The chat has another system message.")
    return Chat(turns, read_tools(row.values.get("tools")), _template_args(row))


def _template_args(row: Columns) -> dict[str, Any]:
    given, name = row.values.get("template_args"), row.names.get("template_args", "")
    if normalise(name) == "enable_thinking" and not is_blank(given):
        given = {
            "enable_thinking": parsed(given.lower() if isinstance(given, str) else given, name)
        }
    return {
        k: x for k, x in as_object(given, name).items() if x is not None and k not in row.ignored
    }


def _without_openai_wrapper(row: Columns) -> Columns:
    """OpenAI's pairs have their messages and tools inside `input`."""
    if not isinstance(wrapper := row.values.get("prompt"), dict) or "messages" not in wrapper:
        return row
    known = ("messages", "tools", "parallel_tool_calls", *row.ignored)
    require_harmless({k: x for k, x in wrapper.items() if k not in known}, "pair", "key")
    tools = None if "tools" in row.ignored else wrapper.get("tools") or row.values.get("tools")
    return replace(row, values=row.values | {"prompt": wrapper["messages"], "tools": tools})


def _after_common_start(row: Columns, sides: list[Any]) -> list[Chat | RawPair]:
    """Two texts that hold their prompt, as TRL reads them."""
    filled = {role for role, value in row.values.items() if not is_blank(value)}
    if beside := [name for x, name in row.names.items() if x in filled - {"chosen", "rejected"}]:
        raise refusal(beside, "column", "These pairs have no prompt for it to go with.")
    texts = [as_text(side, "a side") for side in sides]
    start = len(os.path.commonprefix(texts).removesuffix(" "))  # noqa: RUF071
    if start < _LEAST_SHARED_CHARS:
        raise _no_prompt(row)
    return [RawPair(text[:start], text[start:]) for text in texts]


def _before_own_reply(row: Columns, chat: list[Turn], sides: list[Any]) -> list[Turn]:
    """A chat beside a pair may end with one of its two replies."""
    if chat[-1].message in (_as_turns(row, each, "assistant")[-1].message for each in sides):
        return chat[:-1]
    if "messages" in row.values:
        raise refusal([row.names["messages"]], "last reply of the column", "It is neither side's.")
    return chat


def _two_chats(
    row: Columns, prompt: str | list[Turn], sides: list[Any]
) -> list[Chat | RawPair] | None:
    """A side may be a whole chat, which repeats some or all of the prompt."""
    asked = [*_turns(row, "history"), *([] if is_blank(prompt) else _as_turns(row, prompt, "user"))]
    chats = [_joined(row, asked, _as_turns(row, side, "assistant")) for side in sides]
    alike = takewhile(lambda x: x[0].message == x[1].message, zip(*chats, strict=False))
    shared = min(sum(1 for _ in alike), *(len(each) - 1 for each in chats))
    pair = [_chat(row, [*_given(each[:shared]), *each[shared:]]) for each in chats]
    return [each for each in pair if each] if all(x and x.replies for x in pair) else None


def _joined(row: Columns, asked: list[Turn], side: list[Turn]) -> list[Turn]:
    if side[0].message["role"] == "assistant":
        if not asked:
            raise _no_prompt(row)
        return [*_given(asked), *side]
    before, own = [x.message for x in asked], [x.message for x in side]
    for start, message in enumerate(before):
        if message == own[0] and before[start:] == own[: len(before) - start]:
            return [*_given(asked), *side[len(before) - start :]]
    if is_within([each["content"] for each in before], own):
        return side
    if before[-1]["role"] == own[0]["role"] or own[0]["role"] == "system":
        name = row.names.get("prompt") or row.names.get("messages") or row.names["history"]
        raise refusal([name], "column", "Each side is a whole chat, which begins otherwise.")
    return [*_given(asked), *side]


def _no_prompt(row: Columns) -> UserError:
    if name := row.names.get("prompt") or row.names.get("messages"):
        return UserError(f"this pair's {name} is blank. Fill it in, or delete the row.")
    return UserError("this pair has no prompt, and its two sides do not begin with one.")
