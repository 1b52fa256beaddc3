"""`paceline generate`."""

import argparse
import dataclasses
import json
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.cli.engine_flags import add_engine_flags, engine_settings
from paceline.data.messages import Turn
from paceline.data.samples import Chat
from paceline.data.unused import at_place
from paceline.spec.errors import RunError, UserError
from paceline.spec.run_file import parse_assignment
from paceline.spec.terminal import printable
from paceline.spec.text_files import read_json_object

if TYPE_CHECKING:
    from paceline.api import Completion, Engine, Sampling

HELP = "answer a prompt or a file of them, or chat"

_READING = ("data.columns", "data.ignore", "data.encoding")
_USUAL_TOKENS, _ADAPTER = 512, "adapter"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    one_of = parser.add_mutually_exclusive_group(required=True).add_argument
    one_of("prompt", nargs="?", metavar="PROMPT")
    one_of("--chat", action="store_true", help="answer each line of standard input in turn")
    one_of("--file", type=Path, help="a prompt on each line, or in each row of JSON lines or CSV")
    add = parser.add_argument
    add("--adapter", metavar="NAME_OR_DIR", help="a LoRA adapter for the model")
    add("--set", action="append", default=[], metavar="data.KEY=VALUE", help="how to read --file")
    add("--system", metavar="TEXT", help="a system message, for chats that have none")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-tokens", type=int, metavar="N", help=f"in a reply (default {_USUAL_TOKENS})")
    add("--temperature", type=float, default=0.0, help="default 0, which takes the likeliest token")
    add("--top-k", type=int, metavar="N")
    add("--top-p", type=float, default=1.0, metavar="P")
    add("--n", "-n", type=int, default=1, help="replies to each prompt")
    add("--seed", type=int, metavar="N")
    add("--stop", action="append", default=[], metavar="TEXT", help="ends a reply; may be repeated")
    add("--schema", type=Path, metavar="FILE", help="hold replies to this JSON schema")


def run(arguments: argparse.Namespace) -> None:
    from paceline import api
    from paceline.data.prompts import read_prompts

    if (arguments.chat and (arguments.raw or arguments.n > 1)) or (
        arguments.raw and arguments.system
    ):
        raise UserError("--raw goes with neither --chat nor --system, and --n not with --chat.")
    names = ("max_tokens", "temperature", "top_k", "top_p", "n", "seed", "stop")
    schema = arguments.schema and read_json_object(arguments.schema)
    sampling = api.Sampling(
        json_schema=schema, **{name: getattr(arguments, name) for name in names}
    )
    values = dict(map(parse_assignment, arguments.set))
    if other := [name for name in values if not name.startswith(_READING)]:
        raise UserError(f"--set takes only {', '.join(_READING)} here, and not {other[0]}.")
    reading = api.load_settings(None, values).data
    if arguments.file:
        prompts = read_prompts(arguments.file, reading)
    else:
        prompts = [("", Chat([_said("user", arguments.prompt)]))]
    adapters = {_ADAPTER: arguments.adapter} if arguments.adapter else {}
    with api.Engine(arguments.model, engine_settings(arguments), adapters) as engine:
        session = _Session(engine, sampling, arguments, reading.ignore)
        if arguments.chat:
            session.chat()
        else:
            session.answer(prompts)


class _Session:
    def __init__(
        self,
        engine: "Engine",
        sampling: "Sampling",
        arguments: argparse.Namespace,
        ignored: Sequence[str],
    ) -> None:
        self._ignored = ignored
        self._engine, self._sampling, self._arguments = engine, sampling, arguments
        self._adapter = _ADAPTER if arguments.adapter else None
        # A base model that has no template has learnt no chats.
        has_template = engine.vocabulary(self._adapter).tokenizer.has_template
        self._is_raw = arguments.raw or not (has_template or arguments.chat or arguments.system)

    def answer(self, prompts: Sequence[tuple[str, Chat]]) -> None:
        """All are checked first, and shown in their order as they end."""
        checked = deque(self._checked(*each) for each in prompts)
        if not self._arguments.file and self._sampling.n == 1:
            self._stream(*checked[0])
            return
        started: deque[list[Completion]] = deque()
        for place, _ in prompts:
            while not started or not all(each.finish_reason for each in started[0]):
                while (
                    checked and len(self._engine.scheduler.waiting) < self._engine.sizes.max_batch
                ):
                    started.append(self._submit(*checked.popleft()))
                self._engine.step()
            for completion in started.popleft():
                self._show(completion, place)

    def chat(self) -> None:
        messages: list[Turn] = []
        for line in _lines():
            asked = [*messages, _said("user", line)]
            try:
                messages = [
                    *asked,
                    _said("assistant", self._stream(*self._checked("", Chat(asked)))),
                ]
            except UserError as error:
                if not sys.stdin.isatty():
                    raise
                print(error, file=sys.stderr)

    def _checked(self, place: str, chat: Chat) -> tuple[Any, "Sampling"]:
        engine, system = self._engine, self._arguments.system
        if system and chat.messages[0]["role"] != "system":
            chat = dataclasses.replace(chat, turns=[_said("system", system), *chat.turns])
        is_text = len(chat.turns) == 1 and not (chat.tools or chat.template_args)
        prompt = chat.messages[0]["content"] if self._is_raw and is_text else chat
        with at_place(place, self._ignored) if place else nullcontext():
            if self._arguments.raw and not is_text:
                raise UserError("--raw continues one text, and this row is a chat.")
            (first, *_) = engine.prepare(prompt, self._sampling, self._adapter)
        most = self._sampling.max_tokens or min(first.most_tokens, _USUAL_TOKENS)
        return prompt, dataclasses.replace(self._sampling, max_tokens=most)

    def _submit(self, prompt: Any, sampling: "Sampling") -> list["Completion"]:
        return self._engine.submit(prompt, sampling, self._adapter)

    def _stream(self, prompt: Any, sampling: "Sampling") -> str:
        (completion,), shown = self._submit(prompt, sampling), 0
        while not completion.finish_reason:
            self._engine.step()
            if not self._arguments.json:
                print(printable(completion.text[shown:]), end="", flush=True)
                shown = len(completion.text)
        self._show(completion, "", shown)
        return completion.text

    def _show(self, completion: "Completion", place: str, shown: int = 0) -> None:
        if completion.error:
            raise RunError(completion.error)
        if self._arguments.json:
            fields = ("text", "finish_reason", "tokens", "logprobs", "cached_tokens")
            row = {"place": place} if place else {}
            print(
                json.dumps(
                    row
                    | {name: getattr(completion, name) for name in fields}
                    | {"prompt_tokens": len(completion.prompt)}
                ),
                flush=True,
            )
            return
        heading = f"--- {place}".rstrip() + "\n" if place or self._sampling.n > 1 else ""
        print(printable(heading + completion.text[shown:]), flush=True)
        if completion.finish_reason == "length":
            print(
                f"Cut off at {len(completion.tokens):,} tokens; see --max-tokens.", file=sys.stderr
            )


def _said(role: str, content: str) -> Turn:
    return Turn({"role": role, "content": content}, False)


def _lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401, which gives `input` its history
    with suppress(EOFError):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line
