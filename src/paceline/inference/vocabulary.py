"""A model's tokens, as generation needs them: prompts, stop tokens, bytes and grammars."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLTokenizer

from paceline.data.formats.messages import to_messages
from paceline.data.formats.samples import Chat
from paceline.data.tokenization.tokenizer import Tokenizer
from paceline.inference.grammar import Grammar, compile_schema
from paceline.inference.options import BadRequest
from paceline.spec.errors import UserError
from paceline.spec.model.source import ModelSource
from paceline.spec.text_files import read_json_object

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Chat
"""Text to continue, its token ids, or a chat to answer."""


class Vocabulary:
    def __init__(self, source: ModelSource) -> None:
        self.tokenizer, self.size = Tokenizer(source), source.spec.vocab_size
        # An adapter that was saved with only its tokenizer stops where its base does.
        paths = (each / "generation_config.json" for each in (source.folder, source.weights_folder))
        configs = (*(read_json_object(each) for each in paths if each.is_file()), source.config)
        eos_ids = (x["eos_token_id"] for x in configs if x.get("eos_token_id") is not None)
        named = next(eos_ids, None)
        listed = named if isinstance(named, list) else [named]
        valid = (x for x in listed if isinstance(x, int) and 0 <= x < self.size)
        self.stop_ids = {self.tokenizer.eos_id, *valid}

    def encode(self, prompt: Prompt, most: int) -> list[int]:
        """Tokenize as training does. Text far past `most` tokens is refused before tokenizing."""
        if isinstance(prompt, str):
            ids = self.tokenizer.start_ids_before(prompt) + self._ids(prompt, most, "prompt")
        elif isinstance(prompt, Chat):
            text = self.tokenizer.checked_prompt(prompt)
            ids = self._ids(text, most, "messages")
        elif is_chat(prompt):
            try:
                text = self.tokenizer.prompt(to_messages(list(prompt)))
            except UserError as error:
                raise BadRequest(f"{str(error)[:1].upper()}{str(error)[1:]}", "messages") from None
            ids = self._ids(text, most, "messages")
        else:
            given = prompt.tolist() if hasattr(prompt, "tolist") else prompt
            ids = [int(x) if isinstance(x, int | np.integer) else -1 for x in given]
        if not ids or not 0 <= min(ids) <= max(ids) < self.size:
            raise BadRequest(
                f"A prompt must have one or more tokens, with ids below {self.size:,}.", "prompt"
            )
        return ids

    def bytes_of(self, token: int) -> bytes:
        if (added := self._added.get(token)) is not None:
            return added.encode()
        return self._guide.decode_bytes([token])

    def name_of(self, token: int) -> str:
        """A token's text; or, as in vLLM, `token_id:7` if another token has that text too."""
        text = self.bytes_of(token).decode(errors="backslashreplace")
        return text if self._first_with_text.get(text, token) == token else f"token_id:{token}"

    def grammar(self, schema: Mapping[str, Any]) -> Grammar:
        return compile_schema(schema, self._guide, self._added.values(), self.size)

    def _ids(self, text: str, most: int, param: str) -> list[int]:
        if len(text) > most and len(text) > most * self._longest_token:
            raise too_long(f"The prompt has {len(text):,} characters", most, param)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRequest(
                "The prompt holds half of a surrogate pair, which is not text."
            ) from None
        return list(self.tokenizer.encode([text])[0].ids)

    @cached_property
    def hidden(self) -> dict[int, str]:
        """The special tokens' text by id. A completion's text leaves them out."""
        added = self.tokenizer.backend.get_added_tokens_decoder()
        return {n: token.content for n, token in added.items() if token.special}

    @cached_property
    def identity(self) -> tuple[str, frozenset[int]]:
        return " ".join(self.tokenizer.fingerprints().values()), frozenset(self.stop_ids)

    @cached_property
    def _first_with_text(self) -> dict[str, int]:
        """The first token with each text. Byte tokens, such as `<0x41>`, come last."""
        spellings = {n: self.tokenizer.backend.id_to_token(n) or "" for n in range(self.size)}
        order = sorted(spellings, key=lambda n: (spellings[n].startswith("<0x"), n), reverse=True)
        return {self.bytes_of(n).decode(errors="backslashreplace"): n for n in order}

    @cached_property
    def _longest_token(self) -> int:
        return int(max(map(len, self.tokenizer.backend.get_vocab())))

    @cached_property
    def _added(self) -> dict[int, str]:
        added = self.tokenizer.backend.get_added_tokens_decoder()
        return {n: token.content for n, token in added.items()}

    @cached_property
    def _guide(self) -> LLTokenizer:
        backend = self.tokenizer.backend
        size = max(self.size, backend.get_vocab_size())
        return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=sorted(self.stop_ids))


def is_chat(prompt: Prompt) -> bool:
    if isinstance(prompt, Chat):
        return True
    return len(prompt) > 0 and all(isinstance(each, Mapping) for each in prompt)


def too_long(what: str, most: int, param: str) -> BadRequest:
    message = f"{what}, and the context holds {most:,} tokens."
    return BadRequest(message, param, "context_length_exceeded")
