"""Render a model's Jinja chat template as transformers does, in a sandbox."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn, TypeVar

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from paceline.data.formats.messages import STANDARD_KEYS, Message
from paceline.data.formats.unused import UnusedError, is_harmless, refusal, require_harmless
from paceline.spec.errors import UserError

T = TypeVar("T")

_GIVEN = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
_SEARCHES = ("split", "rsplit", "partition", "rpartition", "startswith", "endswith", "find")
_REASONING = re.compile(r"""[.'"](reasoning_content|reasoning|thinking)\b""")
_PLAIN = """\
{%- for message in messages %}
{{- message.role | capitalize }}: {{ message.content }}
{{- eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}
{%- endfor %}
{{- 'Assistant:' if add_generation_prompt else '' }}"""


def plain_template(add_bos: bool) -> str:
    """The template for a base model that brings none."""
    return "{{- bos_token }}" * add_bos + _PLAIN


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": _now, **special_tokens}
        try:
            self._tree = environment.parse(source)
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"line {error.lineno} of the chat template: {error.message}") from None
        self._variables = {each.name for each in self._tree.find_all(jinja2.nodes.Name)} - _GIVEN
        self._arguments: Mapping[str, Any] = {}
        self.reads_reasoning = _REASONING.search(source) is not None
        """Whether it takes a reply's reasoning from a key of its own."""

    def with_arguments(self, arguments: Mapping[str, Any]) -> "ChatTemplate":
        """They are what transformers calls `chat_template_kwargs`."""
        if unknown := [name for name in arguments if name not in self._variables]:
            raise refusal(
                unknown, "template argument", "The model's chat template has no such one."
            )
        bound = copy.copy(self)
        bound._arguments = arguments
        return bound

    def at_this_time(self) -> "ChatTemplate":
        """With a clock that stands still, so that its renderings can be compared."""
        bound = copy.copy(self)
        bound._arguments = {**self._arguments, "strftime_now": datetime.now().strftime}
        return bound

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
    ) -> str:
        try:
            return self._template.render(
                {"documents": None, **self._arguments},
                messages=messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise UserError(f"the model's chat template refuses this chat: {error}") from None

    def require_read(self, messages: Sequence[Message], tools: Sequence[Any] | None) -> None:
        """Refuse a message's key that neither Paceline nor this template knows."""
        if all(is_harmless(key, "message") for x in messages for key in x.keys() - STANDARD_KEYS):
            return
        watched = [_Watched(each) for each in messages]
        with suppress(UserError):  # which the rendering itself will meet
            self.render(watched, tools)
        for each in watched:
            require_harmless(each.unread, "message", "message key")

    def sought_texts(self) -> set[str]:
        """What it looks for in a message, as with `in` or `split`."""
        nodes = jinja2.nodes
        sought = [x.expr for x in self._tree.find_all(nodes.Compare) if x.ops[0].op.endswith("in")]
        calls = (x for x in self._tree.find_all(nodes.Call) if isinstance(x.node, nodes.Getattr))
        sought += [x.args[0] for x in calls if x.args and getattr(x.node, "attr", "") in _SEARCHES]
        return {str(each.value).strip() for each in sought if isinstance(each, nodes.Const)}


def in_any_form(render: Callable[[list[Message]], T], messages: list[Message]) -> T:
    """DeepSeek's templates want a call as OpenAI logs it, some of them with null content."""
    try:
        return render(messages)
    except UnusedError:
        raise
    except UserError as first:
        for empty in ("", None) if any("tool_calls" in each for each in messages) else ():
            try:
                return render([_as_logged(each, empty) for each in messages])
            except UnusedError:
                raise
            except UserError:
                continue
        raise first from None


def _as_logged(message: Message, empty: str | None) -> Message:
    """With its calls' arguments as JSON text, and `empty` for no content."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"])
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    if not calls:
        return message
    return message | {"tool_calls": calls, "content": message["content"] or empty}


class _Watched(dict[str, Any]):
    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self.unread = {key: x for key, x in message.items() if key not in STANDARD_KEYS}

    def __getitem__(self, key: str) -> Any:
        self.unread.pop(key, None)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class _Generation(jinja2.ext.Extension):
    """Lets `{% generation %}` through. Replies are found the same way with or without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
