"""A model's tokens, as generation needs them: prompts, stop tokens, bytes and grammars."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.samples import to_messages
from paceline.data.tokenizer import Tokenizer
from paceline.inference.options import BadRequest
from paceline.spec.errors import UserError
from paceline.spec.source import ModelSource, read_json_object

if TYPE_CHECKING:
    import llguidance

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text to continue, its token ids, or a chat to answer."""

_MOST_SCHEMA_CHARS = 1 << 18
# Given free whitespace, a small model may never get past it.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """The state of one completion that is held to a schema."""

    def __init__(self, matcher: "llguidance.LLMatcher", size: int) -> None:
        self._matcher, self._size = matcher, size

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def take(self, token: int) -> str | None:
        """The error, if the schema has proved too much for it."""
        self._matcher.consume_token(token)
        return self._matcher.get_error().partition("\n")[0] or None


class Vocabulary:
    def __init__(self, source: ModelSource) -> None:
        self.tokenizer, self.size = Tokenizer(source), source.architecture.vocab_size
        path = source.folder / "generation_config.json"
        named = (read_json_object(path) if path.is_file() else source.config).get("eos_token_id")
        listed = named if isinstance(named, list) else [named]
        self.stop_ids = {
            self.tokenizer.eos_id,
            *(x for x in listed if isinstance(x, int) and 0 <= x < self.size),
        }

    def encode(self, prompt: Prompt, most: int) -> list[int]:
        """The ids that training gives the same text. Far more than `most` are refused unread."""
        if isinstance(prompt, str):
            ids, name = self.tokenizer.start_ids + self._ids(prompt, most), "prompt"
        elif prompt and all(isinstance(each, Mapping) for each in prompt):
            try:
                text = self.tokenizer.prompt(to_messages(list(prompt)))
            except UserError as error:
                raise BadRequest(f"{str(error)[:1].upper()}{str(error)[1:]}", "messages") from None
            ids, name = self._ids(text, most), "messages"
        else:
            ids, name = (
                [int(x) if isinstance(x, int | np.integer) else -1 for x in prompt],
                "prompt",
            )
        if not ids or not 0 <= min(ids) <= max(ids) < self.size:
            raise BadRequest(
                f"A prompt must have one or more tokens, with ids below {self.size:,}.", name
            )
        return ids

    def bytes_of(self, token: int) -> bytes:
        if (special := self._special.get(token)) is not None:
            return special.encode()
        return self._guide.decode_bytes([token])

    def grammar(self, schema: Mapping[str, Any]) -> Grammar:
        from llguidance import LLMatcher

        try:
            if len(text := json.dumps(schema, allow_nan=False)) > _MOST_SCHEMA_CHARS:
                raise ValueError(f"it is past the limit of {_MOST_SCHEMA_CHARS:,} characters")
            matcher = LLMatcher(
                self._guide, LLMatcher.grammar_from_json_schema(text, _JSON_STYLE), log_level=0
            )
            if matcher.is_error():
                raise ValueError(matcher.get_error().partition("\n")[0])
        except (ValueError, TypeError, RecursionError) as error:
            raise BadRequest(
                f"The JSON schema cannot be used: {error}.", "response_format"
            ) from None
        return Grammar(matcher, self.size)

    def _ids(self, text: str, most: int) -> list[int]:
        if len(text) > most and len(text) > most * self._longest_token:
            raise too_long(f"The prompt has {len(text):,} characters", most)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRequest(
                "The prompt holds half of a surrogate pair, which is not text."
            ) from None
        # Of a batch, since that alone lets other threads run meanwhile.
        return list(
            self.tokenizer.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        )

    @cached_property
    def _longest_token(self) -> int:
        return int(max(map(len, self.tokenizer.backend.get_vocab())))

    @cached_property
    def _special(self) -> dict[int, str]:
        return {
            n: token.content
            for n, token in self.tokenizer.backend.get_added_tokens_decoder().items()
        }

    @cached_property
    def _guide(self) -> "llguidance.LLTokenizer":
        from llguidance import LLTokenizer

        backend = self.tokenizer.backend
        size = max(self.size, backend.get_vocab_size())
        return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=sorted(self.stop_ids))


def too_long(what: str, most: int) -> BadRequest:
    return BadRequest(
        f"{what}, and the context holds {most:,} tokens.", "messages", "context_length_exceeded"
    )
