"""Recognise what a row's columns mean from their names."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from paceline.spec.errors import UserError
from paceline.spec.settings import Role, RowKind

# The usual names for each role, the likeliest first.
_NAMES: dict[Role, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "completion": ("completion", "output", "response", "solution", "answer"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "text": ("text", "content"),
    "chosen": ("chosen", "chosen_response", "preferred"),
    "rejected": ("rejected", "rejected_response"),
    "input_ids": ("input_ids", "token_ids"),
    "labels": ("labels",),
}
# Each kind of row: the roles that it needs, and those that it may have.
_KINDS: dict[RowKind, tuple[tuple[set[Role], set[Role]], ...]] = {
    "replies": (
        ({"messages"}, {"system", "tools"}),
        ({"prompt", "completion"}, {"input", "system", "tools"}),
        ({"text"}, set()),
        ({"input_ids"}, {"labels"}),
    ),
    "pairs": (({"chosen", "rejected"}, {"prompt", "input", "system", "tools"}),),
    "prompts": (
        ({"messages"}, {"completion", "system", "tools"}),
        ({"prompt"}, {"completion", "input", "system", "tools"}),
    ),
}
_EXPECTED: dict[RowKind, str] = {
    "replies": "messages, conversations, prompt/completion, instruction/output, question/answer, "
    "text or input_ids. Name yours with --set data.columns.prompt=NAME --set "
    "data.columns.completion=NAME, or with data.columns.messages or data.columns.text.",
    "pairs": "chosen and rejected, with or without a prompt. Name yours with "
    "--set data.columns.chosen=NAME --set data.columns.rejected=NAME.",
    "prompts": "prompt, question, instruction or messages. Name yours with "
    "--set data.columns.prompt=NAME.",
}


def recognise(
    columns: Iterable[str], named: Mapping[Role, str], kind: RowKind = "replies"
) -> dict[Role, str] | None:
    """The column for each role, or None if these make no row. The user's names come first."""
    unused = {normalise(column): column for column in columns}
    found: dict[Role, str] = {}
    for role, name in named.items():
        if normalise(name) in unused:
            found[role] = unused.pop(normalise(name))
    for role, names in _NAMES.items():
        usual = next((name for name in names if name in unused), None)
        if usual and role not in named:
            found[role] = unused.pop(usual)
    for needed, optional in _KINDS[kind]:
        if needed <= found.keys() and named.keys() <= (needed | optional) & found.keys():
            return {role: found[role] for role in found if role in needed | optional}
    return None


def columns_of(
    fields: Mapping[str, Any], named: Mapping[Role, str], kind: RowKind = "replies"
) -> dict[Role, str]:
    """The column for each role of a row; none for a blank one. A null hides no other column."""
    given = tuple([column for column, value in fields.items() if value is not None])
    columns = _recognised(given, tuple(named.items()), kind) or recognise(fields, named, kind) or {}
    if not columns and filled(fields):
        raise unrecognised(fields, named, kind)
    if "text" in columns and not named:
        refuse_lone_message(fields)
    return columns


@lru_cache(64)
def _recognised(
    columns: tuple[str, ...], named: tuple[tuple[Role, str], ...], kind: RowKind
) -> dict[Role, str] | None:
    return recognise(columns, dict(named), kind)


def filled(fields: Mapping[str, Any]) -> list[str]:
    return [column for column, value in fields.items() if value not in (None, "", [])]


def is_message(value: Any) -> bool:
    keys = set(map(normalise, value)) if isinstance(value, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def refuse_lone_message(row: Mapping[str, Any]) -> None:
    if is_message(row):
        raise UserError('this row is one message. Put a whole chat in each row, under "messages".')


def unrecognised(columns: Collection[str], named: Mapping[Role, str], kind: RowKind) -> UserError:
    listed = ", ".join(column[:40] for column in list(columns)[:20]) or "none"
    if named:
        asked = ", ".join(f"{role} = {name}" for role, name in named.items())
        return UserError(
            f"data.columns asks for {asked}, but that makes no row from the columns here: {listed}."
        )
    if kind == "replies" and recognise(columns, {}, "pairs"):
        return UserError("these are chosen and rejected pairs, for `train --objective dpo`.")
    return UserError(f"the columns here ({listed}) are not {_EXPECTED[kind]}")


@lru_cache(1024)
def normalise(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").casefold().split())
