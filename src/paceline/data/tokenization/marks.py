"""Find what a template makes of a chat's pieces, by rendering it again with a mark on each."""

import re
from collections.abc import Sequence
from typing import Any

from paceline.data.formats.messages import Message
from paceline.data.formats.unused import UnusedError
from paceline.spec.errors import UserError

MARK = "zq7pl4mk"
"""Letters and digits pass through `trim` and `tojson` unchanged."""
MARKS = re.compile(rf"{MARK}(\d+)([ab]|c\d+c|t)")
"""Of a message: its start, its end, or the name of its nth call. Or of a tool, its name."""

# Space and an outer tag stay outside the marks, since templates trim or test for them.
_LEAD = re.compile(r"\s*(?:<\w+>)?")
_TRAIL_REVERSED = re.compile(r"\s*(?:>\w+/<)?")


class Places(dict[tuple[int, str], int]):
    """Where each mark would be in the text that has none."""

    def __missing__(self, key: tuple[int, str]) -> int:
        raise UserError(f"message {key[0] + 1} is empty, so the reply beside it cannot be found.")


def marked_messages(messages: Sequence[Message]) -> list[Message]:
    """A reply's own words get no marks."""
    return [_marked(index, message) for index, message in enumerate(messages)]


def marked_tools(tools: Sequence[Any] | None) -> list[Any] | None:
    return [_renamed(x, f"{MARK}{n}t") for n, x in enumerate(tools)] if tools else None


def find_marks(marked: str, messages: Sequence[Message], tools: Sequence[Any] | None) -> Places:
    """Refuses a chat of which the template has left out a message, a call or a tool."""
    places, removed = Places(), 0
    for mark in MARKS.finditer(marked):
        places[int(mark[1]), mark[2]] = mark.start() - removed
        removed += len(mark[0])
    for index, message in enumerate(messages):
        role = message["role"]
        if role != "assistant" and message["content"].strip() and (index, "b") not in places:
            raise UserError(f"the model's chat template leaves out message {index + 1} ({role}).")
        for number, call in enumerate(message.get("tool_calls", ())):
            if (index, f"c{number}c") not in places:
                raise UserError(
                    f"the model's chat template leaves out the call of the tool {_name(call)} "
                    f"in message {index + 1}."
                )
    if any(_name(tool) and (n, "t") not in places for n, tool in enumerate(tools or ())):
        raise UnusedError("the model's chat template leaves out the list of tools.", ["tools"])
    return places


def _marked(index: int, message: Message) -> Message:
    content = message["content"]
    if calls := message.get("tool_calls"):
        calls = [_renamed(call, f"{MARK}{index}c{n}c") for n, call in enumerate(calls)]
        return message | {"tool_calls": calls}
    if message["role"] == "assistant" or (message["role"] == "system" and not content.strip()):
        return message
    start = _match_length(_LEAD, content)
    end = max(start, len(content) - _match_length(_TRAIL_REVERSED, content[::-1]))
    inner = f"{MARK}{index}a{content[start:end]}{MARK}{index}b"
    return message | {"content": content[:start] + inner + content[end:]}


def _name(tool: Any) -> str:
    """Of a tool or of a call."""
    function = tool.get("function") if isinstance(tool, dict) else None
    return str(function.get("name") or "") if isinstance(function, dict) else ""


def _renamed(tool: Any, mark: str) -> Any:
    name = _name(tool)
    return tool | {"function": tool["function"] | {"name": name + mark}} if name else tool


def _match_length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
