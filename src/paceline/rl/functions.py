"""A user's rewards and environment, as a worker process loads and calls them."""

import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import math
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paceline.rl.environments import Environment, Message, describe_tool, tool_calls
from paceline.rl.rewards import built_in
from paceline.spec.errors import UserError, suggest
from paceline.spec.functions import file_of

_ONE_LOOP = asyncio.Runner()  # a function may keep a connection from call to call

OWN_FRAMES = (str(Path(__file__).parents[1]), "<frozen", "<string>")
"""Prefixes of the file names of stack frames that are not the user's."""


class Scored(NamedTuple):
    rewards: list[float | None]
    metrics: list[tuple[str, float]]
    notes: dict[str, list[Any]]


class Functions:
    def __init__(self, rewards: Sequence[str], environment: str | None) -> None:
        self._checks = [built_in(each) for each in rewards]
        named = zip(rewards, self._checks, strict=True)
        self._rewards = [None if check else _load(name) for name, check in named]
        for name, each in zip(rewards, self._rewards, strict=True):
            if each is not None and not callable(each):
                raise UserError(f"--reward {name} is not a function.")
        self._environment = _environment(environment) if environment else None

    def tools(self) -> list[Any] | None:
        return [describe_tool(each) for each in getattr(self._environment, "tools", ())] or None

    def score(self, number: int, given: dict[str, Any], answer: Any, last: list[str]) -> Scored:
        """Run reward `number`. `given` has TRL's keywords; built-ins take the `last` messages."""
        scored = Scored([], [], {})
        if check := self._checks[number]:
            values = [check(text, answer) for text in last]
        else:
            if "environments" in given:
                given["environments"] = [x and pickle.loads(x) for x in given["environments"]]
            given["log_metric"] = lambda name, x: scored.metrics.append((str(name), float(x)))
            given["log_extra"] = lambda name, x: scored.notes.update({str(name): [*map(str, x)]})
            values = _call(self._rewards[number], given)
        if not hasattr(values, "__len__") or isinstance(values, str) or len(values) != len(last):
            raise TypeError(f"a reward gives a list of {len(last)} numbers, not {values!r:.80}")
        return scored._replace(rewards=[_number(each) for each in values])

    def answer(
        self, state: bytes | None, row: dict[str, Any], message: Message
    ) -> tuple[bytes, Message, list[Message]]:
        """Return the pickled environment, the message with its tool calls, and the replies."""
        assert self._environment is not None
        environment = pickle.loads(state) if state else _call(self._environment, row)
        if calls := list(tool_calls(message["content"])):
            message = message | {"tool_calls": calls}
        replies = _awaited(environment.step(message)) or []
        replies = [{"role": "user", "content": replies}] if isinstance(replies, str) else replies
        if not all(
            isinstance(x, dict) and "role" in x and isinstance(x.get("content"), str)
            for x in replies
        ):
            raise TypeError(f"step gives text, a list of messages or None, not {replies!r:.80}")
        return pickle.dumps(environment), message, list(replies)


def user_traceback() -> str:
    """The traceback of the current error, without Paceline's frames or the importer's."""
    error = traceback.TracebackException(*sys.exc_info())
    error.stack[:] = [x for x in error.stack if not x.filename.startswith(OWN_FRAMES)]
    return "".join(error.format()).rstrip()


def _call(function: Callable[..., Any] | None, keywords: dict[str, Any]) -> Any:
    """Call a function with only the keywords that it takes, and await it if it is async."""
    assert function is not None
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        keywords = {name: value for name, value in keywords.items() if name in parameters}
    return _awaited(function(**keywords))


def _awaited(result: Any) -> Any:
    return _ONE_LOOP.run(result) if inspect.iscoroutine(result) else result


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        raise TypeError(f"a reward gives numbers, not {value!r:.80}")
    return None if value is None else float(value) if math.isfinite(value) else math.nan


def _environment(name: str) -> Any:
    found = _load(name)
    if isinstance(found, list | tuple) and all(map(callable, found)):
        _Tools.tools = found
        return _Tools
    if not (isinstance(found, type) and hasattr(found, "step")):
        raise UserError(
            f"rl.environment {name} is neither a class with `step` nor a list of tools."
        )
    return found


class _Tools(Environment):
    """The environment for a plain list of tools."""


def _load(function: str) -> Any:
    place, _, name = function.rpartition(":")
    if not place:
        raise UserError(f"{function} must have the form FILE.py:NAME.")
    try:
        if (file := file_of(function)) is None:
            module = importlib.import_module(place)
        elif (module := sys.modules.get(key := _module_name(str(file)))) is None:  # type: ignore[assignment]
            sys.path.append(str(file.parent))  # for its neighbors
            spec = importlib.util.spec_from_file_location(key, file)
            assert spec and spec.loader
            module = sys.modules[key] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    except (Exception, SystemExit):
        raise UserError(f"{place} cannot be loaded.\n{user_traceback()}") from None
    if not hasattr(module, name):
        own = [x for x, value in vars(module).items() if callable(value) and x[0] != "_"]
        raise UserError(f"{place} has no {name}. {suggest(name, own) if own else ''}".strip())
    return getattr(module, name)


def _module_name(path: str) -> str:
    return f"paceline_user_{hashlib.sha256(path.encode()).hexdigest()[:12]}"
