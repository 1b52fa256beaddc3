"""Make one of three kinds of sample from a row of any shape: a chat, a raw pair, or text."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.data.columns import normalise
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
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """In the form that chat templates take, each with text as its `content`."""
    trained: list[bool]
    """For each message, whether it is a reply to learn."""
    tools: list[Any] | None = None


@dataclass(frozen=True)
class RawPair:
    prompt: str
    completion: str


Sample = Chat | RawPair | str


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
        prompt, completion = (_text(row[role], columns[role]) for role in ("prompt", "completion"))
        if (extra := _text(row.get("input"), "input")).strip():
            prompt = f"{prompt}\n\n{extra}" if prompt.strip() else extra
        system = _text(row.get("system"), "system")
        if not prompt.strip() or not completion.strip():
            return None
        if raw:
            return RawPair(f"{system}\n\n{prompt}" if system.strip() else prompt, completion)
        context, turns = _turns(prompt, "user"), _turns(completion, "assistant")
    return _chat(context, turns, row)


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
