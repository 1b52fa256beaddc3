"""Read a file of prompts."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.data.columns import recognise, refuse_lone_message
from paceline.data.json_reader import json_values
from paceline.data.row import LineError
from paceline.data.samples import Message, to_question
from paceline.spec.errors import UserError
from paceline.spec.text_files import find_header, read_text, table_rows

_COLUMN = (
    r'(?<![^,;\t|\r\n])[ "]{0,9}(?:prompt|instruction|question|query|problem|messages)'
    r'[ "]{0,9}(?=[,;\t|\r\n]|$)'
)


def read_prompts(path: Path) -> list[tuple[str, list[Message]]]:
    """Each as a chat, with its place. A row's own answer is left out, so training data will do."""
    prompts = []
    for line, row in _rows(path):
        try:
            prompts.append((f"{path}:{line}", _chat(row)))
        except UserError as error:
            raise UserError(f"{path}:{line}: {error}") from None
    if not prompts:
        raise UserError(f"{path} has no prompts.")
    return prompts


def _rows(path: Path) -> Iterator[tuple[int, Any]]:
    text, suffix = read_text(path, errors="strict"), path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        try:
            yield from json_values(io.StringIO(text, newline=None))
        except LineError as error:
            raise UserError(f"{path}:{error}") from None
    elif suffix in (".csv", ".tsv"):
        if (header := find_header(text, _COLUMN)) is None:
            raise UserError(f"{path} has no header with the column prompt.")
        yield from table_rows(text, header, path)
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        yield from ((number, line.rstrip()) for number, line in lines if line.strip())


def _chat(row: Any) -> list[Message]:
    if not isinstance(row, dict):
        row = {"messages" if isinstance(row, list) else "prompt": row}
    refuse_lone_message(row)
    fields = {key: value for key, value in row.items() if value is not None}
    if not (columns := recognise(fields, {}, "prompts")):
        raise UserError("a row needs a prompt or messages.")
    if (question := to_question(fields, columns)) is None:
        is_chat = "messages" in columns
        raise UserError("the chat has nothing to answer." if is_chat else "the prompt is empty.")
    return question.messages
