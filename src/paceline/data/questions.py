"""Turn sources into prompts to sample from, each with the row that its rewards are given."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from paceline.data.columns import columns_of, normalise
from paceline.data.encode import EncodedPrompt, clipped
from paceline.data.files import DataFile
from paceline.data.readers import Source, read_rows
from paceline.data.samples import Message, to_messages, to_question
from paceline.data.summary import Summary
from paceline.data.tokenizer import Tokenizer
from paceline.spec.errors import UserError
from paceline.spec.settings import RunSettings

_AT_ONCE, _MOST_COLUMNS = 256, 256


class Prompt(NamedTuple):
    tokens: list[int]
    messages: list[Message]
    tools: list[Any] | None
    text: str | None
    """If the row gives it as plain text, and not as a chat."""
    is_raw: bool
    """Whether it is to be continued as it is, without the chat template."""
    reply: str
    """The row's own, if it has one."""
    answer: Any
    """What the built-in rewards compare with."""
    columns: dict[str, Any]
    """All but the prompt's own."""

    @classmethod
    def read(cls, tokens: list[int], record: bytes) -> "Prompt":
        return cls(tokens, *json.loads(record))


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, settings: RunSettings, seq_len: int) -> None:
        self._tokenizer, self._settings, self._seq_len = tokenizer, settings, seq_len
        self.summary = Summary()

    def encode(self, sources: Iterable[Source]) -> Iterator[EncodedPrompt]:
        rows = (row for source in sources for row in self._read(source))
        while batch := list(itertools.islice(rows, _AT_ONCE)):
            texts = [text for _, text, _ in batch]
            encodings = self._tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
            for (place, _, prompt), encoding in zip(batch, encodings, strict=True):
                ids = prompt.tokens + encoding.ids
                if len(ids) >= self._seq_len:
                    self.summary.count("too_long", place)
                    continue
                self.summary.longest_prompt = max(self.summary.longest_prompt, len(ids))
                record = json.dumps(prompt[1:], default=str).encode()
                yield EncodedPrompt(np.array(ids, np.int64), record)

    def _read(self, source: Source) -> Iterator[tuple[str, str, Prompt]]:
        if isinstance(source, DataFile) and source.format == "text":
            raise UserError(f"{source} is plain text. Give rows with a prompt, as in JSONL or CSV.")
        for place, fields in read_rows(source, self._settings.data, self.summary, "prompts"):
            self.summary.rows += 1
            try:
                if (prompt := self._prompt(fields)) is None:
                    self.summary.count("empty", place)
                    continue
                if len(self.summary.columns) < _MOST_COLUMNS:
                    self.summary.columns |= dict.fromkeys(prompt.columns)
                if prompt.is_raw:
                    text = "\n\n".join(each["content"] for each in prompt.messages)
                else:
                    text = self._tokenizer.prompt(prompt.messages, prompt.tools)
                    self.summary.plain_template = not self._tokenizer.has_template
                yield place, clipped(text, self._seq_len), prompt
            except UserError as error:
                raise UserError(f"{place}: {error}") from None

    def _prompt(self, fields: Mapping[str, Any]) -> Prompt | None:
        """Its tokens are as yet only those that go before its text."""
        data, rl = self._settings.data, self._settings.rl
        columns = columns_of(fields, data.columns, "prompts")
        if (question := to_question(fields, columns)) is None:
            return None
        own = columns.get("messages") or columns["prompt"]
        is_raw = data.raw_prompts or not self._tokenizer.has_template
        is_raw = is_raw and question.is_text and not rl.environment
        others = {normalise(key): value for key, value in fields.items() if key != own}
        given = None if "completion" in data.columns else others.get("answer")
        # A reward may also ask for a column by its own spelling, if that is a name in Python.
        as_spelt = {key: x for key, x in fields.items() if key != own and key.isidentifier()}
        return Prompt(
            self._tokenizer.start_ids if is_raw else [],
            to_messages(question.messages, rl.system_prompt),
            question.tools,
            question.messages[-1]["content"] if question.is_text else None,
            is_raw,
            question.reply,
            question.reply if given is None else given,
            others | as_spelt,
        )
