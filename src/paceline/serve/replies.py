"""OpenAI's responses, whole and in chunks."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from paceline.inference.completion import Completion
from paceline.inference.vocabulary import Vocabulary
from paceline.serve.requests import ChatRequest, Request
from paceline.serve.worker import Piece

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    def __init__(self, request: Request, model: str, vocabulary: Vocabulary) -> None:
        self._request, self._vocabulary = request, vocabulary
        self._is_chat = isinstance(request, ChatRequest)
        kind = "chat.completion" + ".chunk" * request.stream if self._is_chat else "text_completion"
        self._head: Json = {
            "id": f"{'chat' * self._is_chat}cmpl-{uuid.uuid4().hex}",
            "object": kind,
        }
        self._head |= {"created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._offsets: Counter[int] = Counter()

    def of(self, pieces: Sequence[Piece], ended: Sequence[Completion] = ()) -> Json:
        """With the usage, if it is given the completions that have `ended`."""
        usage = {"usage": self._usage(ended)} if ended else {}
        return {
            **self._head,
            "choices": [self._choice(each) for each in sorted(pieces, key=lambda x: x.choice)],
            **usage,
        }

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {
            "index": piece.choice,
            "finish_reason": piece.finish_reason,
            "logprobs": None,
        }
        if self._request.listed_logprobs is not None:
            listed = self._chat_logprobs if self._is_chat else self._text_logprobs
            choice["logprobs"] = listed(piece)
        if not self._is_chat:
            return choice | {"text": piece.text}
        message = {"content": piece.text}
        if piece.choice not in self._begun:
            message["role"] = "assistant"
        self._begun.add(piece.choice)
        return choice | {"delta" if self._request.stream else "message": message}

    def _usage(self, completions: Sequence[Completion]) -> Json:
        """A prompt counts once, however many completions it has."""
        count = self._request.n
        groups = [completions[first : first + count] for first in range(0, len(completions), count)]
        prompts = sum(len(x[0].prompt) for x in groups)
        made = sum(len(x.tokens) for x in completions)
        cached = sum(min(each.cached_tokens for each in group) for group in groups)
        return {
            "prompt_tokens": prompts,
            "completion_tokens": made,
            "total_tokens": prompts + made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _chat_logprobs(self, piece: Piece) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = self._vocabulary.bytes_of(token)
            return {
                "token": self._text(token),
                "logprob": max(logprob, _LEAST_LOGPROB),
                "bytes": list(raw),
            }

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top.items()]}
            for token, logprob, top in zip(
                piece.tokens, piece.logprobs, piece.top_logprobs, strict=True
            )
        ]
        return {"content": content}

    def _text_logprobs(self, piece: Piece) -> Json:
        offsets = []
        for token in piece.tokens:
            offsets.append(self._offsets[piece.choice])
            # A character counts at its first byte.
            shown = b"" if token in self._vocabulary.hidden else self._vocabulary.bytes_of(token)
            self._offsets[piece.choice] += sum(x & 0xC0 != 0x80 for x in shown)
        tops = [
            {self._vocabulary.name_of(k): max(v, _LEAST_LOGPROB) for k, v in x.items()}
            for x in piece.top_logprobs
        ]
        return {
            "tokens": [*map(self._vocabulary.name_of, piece.tokens)],
            "token_logprobs": piece.logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _text(self, token: int) -> str:
        return self._vocabulary.bytes_of(token).decode(errors="backslashreplace")


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> Json:
    usual = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else usual
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
