"""Make samples from a row of any shape: a chat, a raw pair or text; two of them; or a question."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.columns import is_message, normalise
from paceline.spec.errors import UserError, suggest
from paceline.spec.settings import Role

Message = dict[str, Any]

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_SIDES: tuple[Role, Role] = ("chosen", "rejected")
_NO_LABEL, _LEAST_SHARED_CHARS = -100, 4
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """In the form that chat templates take, each with text as its `content`."""
    trained: list[bool]
    """For each message, whether it is a reply to learn."""
    tools: list[Any] | None = None

    def ending_at(self, reply: int) -> "Chat":
        """With that reply last, and so laid out as it was when the model would have written it."""
        return Chat(self.messages[: reply + 1], [*[False] * reply, True], self.tools)


@dataclass(frozen=True)
class RawPair:
    prompt: str
    completion: str


Sample = Chat | RawPair | str


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    tools: list[Any] | None
    reply: str
    """The row's own, if it has one."""
    is_text: bool
    """Whether the row gives the prompt as plain text, and not as a chat."""


def to_sample(fields: Mapping[str, Any], columns: Mapping[Role, str], raw: bool) -> Sample | None:
    """The row's sample, or None if it holds nothing to learn.

    With `raw`, a plain prompt and completion are kept as they are, and not made into a chat.
    """
    if not columns:
        return None
    row = {role: fields[column] for role, column in columns.items()}
    if "text" in row:
        text = _text(row["text"], columns["text"])
        return text if text.strip() else None

    if "messages" in row:
        context, turns = [], _list(row["messages"], columns["messages"])
    elif isinstance(row["prompt"], list) or isinstance(row["completion"], list):
        if row.get("input"):
            raise UserError(f"{columns['input']} has no place in a prompt that is a chat.")
        context, turns = _turns(row["prompt"], "user"), _turns(row["completion"], "assistant")
    else:
        prompt, completion = _prompt(row, columns), _text(row["completion"], columns["completion"])
        system = _text(row.get("system"), "system")
        if not prompt.strip() or not completion.strip():
            return None
        if raw:
            return RawPair(f"{system}\n\n{prompt}" if system.strip() else prompt, completion)
        context, turns = _turns(prompt, "user"), _turns(completion, "assistant")
    return _chat(context, turns, row)


def to_pair(
    fields: Mapping[str, Any], columns: Mapping[Role, str], raw: bool
) -> list[Chat | RawPair] | None:
    """The chosen and the rejected sample. Without a prompt, it is what both begin with."""
    if not columns:
        return None
    row = {role: fields[column] for role, column in columns.items()}
    sides, prompt = [_structured(row["chosen"]), _structured(row["rejected"])], row.get("prompt")
    if all(isinstance(side, list) and side for side in sides):
        chats = [to_messages(side) for side in sides]
        shared = sum(1 for _ in takewhile(lambda x: x[0] == x[1], zip(*chats, strict=False)))
        if chats[0][0]["role"] != "assistant":  # they are whole, whatever the prompt repeats
            shared = min(shared, *(len(chat) - 1 for chat in chats))
            prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
    elif not prompt and not any(isinstance(side, list) for side in sides):
        texts = [_text(row[role], columns[role]) for role in _SIDES]
        if not all(text.strip() for text in texts):
            return None
        start = len(os.path.commonprefix(texts).removesuffix(" "))  # noqa: RUF071
        if start < _LEAST_SHARED_CHARS:
            return None  # they begin alike only by chance, and the prompt is missing
        return [RawPair(text[:start], text[start:]) for text in texts]
    samples = []
    for role, side in zip(_SIDES, sides, strict=True):
        own = {key: value for key, value in columns.items() if key not in _SIDES}
        own |= {"prompt": columns.get("prompt", "prompt"), "completion": columns[role]}
        given = {**fields, own["prompt"]: _structured(prompt) or [], columns[role]: side}
        if not isinstance(sample := to_sample(given, own, raw), Chat | RawPair):
            return None
        samples.append(sample)
    return samples


def to_question(fields: Mapping[str, Any], columns: Mapping[Role, str]) -> Question | None:
    """A chat to answer, or None if the row asks nothing."""
    row = {role: fields[column] for role, column in columns.items()}
    given = row["messages"] if "messages" in row else _structured(row.get("prompt"))
    if is_text := "prompt" in row and not isinstance(given, list):
        given = _turns(prompt, "user") if (prompt := _prompt(row, columns)).strip() else []
    messages, reply = to_messages(given, row.get("system")), row.get("completion")
    while messages and messages[-1]["role"] == "assistant":
        reply = messages.pop()["content"]
    if isinstance(reply, list) and reply and is_message(reply[-1]):
        reply = to_messages(reply)[-1]["content"]
    reply = json.dumps(reply, default=str) if isinstance(reply, dict | list) else reply
    tools = _list(row.get("tools"), "tools") or None
    return Question(messages, tools, _text(reply, "the answer"), is_text) if messages else None


def to_ids(
    fields: Mapping[str, Any], columns: Mapping[Role, str]
) -> tuple[NDArray[np.int64], NDArray[np.bool_] | None]:
    """A row's own token ids and, if it has labels as transformers takes them, its targets."""
    ids = _numbers(fields[columns["input_ids"]], columns["input_ids"])
    if "labels" not in columns:
        return ids, None
    labels = _numbers(fields[columns["labels"]], columns["labels"])
    if len(labels) != len(ids) or ((labels != ids) & (labels != _NO_LABEL)).any():
        raise UserError(f"each label must be the id in its place, or {_NO_LABEL}.")
    return ids, (labels != _NO_LABEL) & (np.arange(len(ids)) > 0)


def _numbers(value: Any, name: str) -> NDArray[np.int64]:
    with suppress(ValueError):
        numbers = np.array(_list(value, name))
        if numbers.ndim == 1 and (numbers.dtype == np.int64 or not len(numbers)):
            return numbers.astype(np.int64)
    raise UserError(f"{name} must be a list of whole numbers, and is {value!r:.60}.")


def _prompt(row: Mapping[Role, Any], columns: Mapping[Role, str]) -> str:
    prompt, extra = _text(row["prompt"], columns["prompt"]), _text(row.get("input"), "input")
    return "\n\n".join(part for part in (prompt, extra) if part.strip())


def _structured(value: Any) -> Any:
    """Messages as a list, also where a table holds them as JSON text or a row has just one."""
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(ValueError, RecursionError):
            value = parsed if is_message((parsed := json.loads(value))[0]) else value
    return [value] if is_message(value) else value


def to_messages(given: Any, system: Any = None) -> list[Message]:
    """A chat to answer, in the form that training gives it."""
    messages = [message for message, _ in _numbered(_list(given, "messages"))]
    if (text := _text(system, "system")).strip() and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text})
    return messages


def _numbered(given: Iterable[Any]) -> Iterator[tuple[Message, bool]]:
    for number, each in enumerate(given, 1):
        try:
            yield _message(each)
        except UserError as error:
            raise UserError(f"message {number}: {error}") from None


def _chat(context: list[Any], turns: list[Any], row: Mapping[Role, Any]) -> Chat | None:
    messages, trained = [], []
    for number, (message, flagged) in enumerate(_numbered([*context, *turns]), 1):
        says_something = message["content"].strip() or "tool_calls" in message
        is_reply = message["role"] == "assistant" and bool(says_something)
        messages.append(message)
        trained.append(is_reply and flagged and number > len(context))
    if not any(trained):
        return None
    system = _text(row.get("system"), "system")
    if system.strip() and messages[0]["role"] != "system":
        messages, trained = [{"role": "system", "content": system}, *messages], [False, *trained]
    elif system.strip() not in ("", messages[0]["content"].strip()):
        raise UserError("the system column and the chat's own system message differ.")
    return Chat(messages, trained, _list(row.get("tools"), "tools") or None)


def _message(given: Any) -> tuple[Message, bool]:
    """A message in OpenAI's or ShareGPT's form, and whether its own flag lets it be learned."""
    if not isinstance(given, dict):
        raise UserError(f"expected an object with role and content, not {given!r:.60}.")
    fields = {normalise(key): value for key, value in given.items() if value is not None}
    alias = normalise(str(fields.pop("role", None) or fields.pop("from", "")))
    if alias not in _ROLE_OF:
        problem = f"the role {alias!r} is unknown" if alias else "there is no role"
        raise UserError(f"{problem}. {suggest(alias, _ROLES)}")
    role = _ROLE_OF[alias]
    has_content = {"content", "value"} & {normalise(key) for key in given}
    content = fields.pop("content", fields.pop("value", None))
    if alias == "function_call":
        fields["tool_calls"], content = _parse(content, "function_call"), ""
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if not has_content and not calls and fields.keys() - {"name", "weight", "train"}:
        raise UserError(f"there is no content, only {', '.join(fields)}.")
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)

    weight = fields.pop("weight", fields.pop("train", 1))
    if weight not in (0, 1):
        raise UserError(f"weight or train must be 0 or 1, and is {weight!r:.20}.")
    message = fields | {"role": role, "content": _content(content)}
    if calls:
        calls = [calls] if isinstance(calls, dict) else _list(calls, "tool_calls")
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if reasoning := next((fields[key] for key in _REASONING_KEYS if fields.get(key)), None):
        reasoning = _text(reasoning, "reasoning")
        message |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates differ
    return message, bool(weight)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool call needs a name, and this has none: {call!r:.60}.")
    # OpenAI's logs hold the arguments as JSON text; templates expect the object.
    arguments = _parse(function.get("arguments") or {}, "a tool call's arguments")
    return {
        **({"id": call["id"]} if "id" in call else {}),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _content(content: Any) -> str:
    if not _is_parts(content):
        return _text(content, "content")
    if other := [part["type"] for part in content if part["type"] != "text"]:
        raise UserError(f"content of type {other[0]!r} is not supported; only text is.")
    return "".join(_text(part.get("text"), "text") for part in content)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _text(value: Any, name: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise UserError(f"{name} must be text, and is {value!r:.60}.")
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _list(value: Any, name: str) -> list[Any]:
    value = _parse(value, name) if value else []
    if not isinstance(value, list):
        raise UserError(f"{name} must be a list, and is {value!r:.60}.")
    return value


def _parse(value: Any, name: str) -> Any:
    """A structure, which a table or a log may hold as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is text, but not valid JSON: {error}.") from None
