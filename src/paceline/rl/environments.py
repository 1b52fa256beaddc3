"""RL environments and tools, which reply to the model's turns."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, cast

from pydantic import TypeAdapter, ValidationError, validate_call

Message = dict[str, Any]

_CALL = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:')


class Environment:
    """Replies to the model's turns in an episode. Subclass it, and set `tools` or `step`.

    Each episode has its own instance, made from its row's columns. It is pickled between turns,
    since any process may run the next one.
    """

    tools: ClassVar[Sequence[Callable[..., Any]]] = ()
    """Functions that the model may call. Their signatures and docstrings go into the prompt."""

    def __init__(self, **row: Any) -> None:
        self.row = row
        """The columns of the episode's row, with its messages as `prompt`."""

    def step(self, message: Message) -> str | list[Message] | None:
        """Reply to the model's message: with the user's text, with messages, or with None to end.

        By default, this runs the message's `tool_calls`, and ends when there are none.
        """
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return [{"role": "tool", "name": x["name"], "content": self.call(**x)} for x in calls]

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        """Run a tool, and return its result as text. An error becomes text too, for the model."""
        tool = next((each for each in self.tools if each.__name__ == name), None)
        if tool is None:
            return f"Error: there is no tool {name}."
        try:
            result = validate_call(tool)(**arguments)
        except ValidationError as error:
            return "Error: " + "; ".join(f"{x['loc'][0]}: {x['msg']}" for x in error.errors())
        except Exception as error:
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result, default=str)


def describe_tool(tool: Callable[..., Any]) -> dict[str, Any]:
    """A function's JSON schema, in the form that chat templates take."""
    parameters = TypeAdapter(cast(Any, tool)).json_schema()
    parameters.pop("additionalProperties", None)
    for each in parameters.get("properties", {}).values():
        each.pop("title", None)
    function = {"name": tool.__name__, "description": inspect.getdoc(tool) or ""}
    return {"type": "function", "function": function | {"parameters": parameters}}


def tool_calls(text: str) -> Iterator[dict[str, Any]]:
    """Parse tool calls: JSON with a name and arguments, as Qwen, Llama 3 and Mistral write it."""
    place, text = 0, text.rpartition("</think>")[2]
    while found := _CALL.search(text, place):
        try:
            call, place = json.JSONDecoder().raw_decode(text, found.start())
        except (ValueError, RecursionError):
            place = found.end()
            continue
        arguments = call.get("arguments", call.get("parameters"))
        if isinstance(call.get("name"), str) and isinstance(arguments, dict):
            yield {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
