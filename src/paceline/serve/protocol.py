"""OpenAI's requests and responses. An unsupported parameter that matters is refused."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from paceline.inference.completion import Completion
from paceline.inference.options import MOST_CHOICES, BadRequest, Sampling
from paceline.inference.vocabulary import Prompt, Vocabulary
from paceline.serve.worker import Delta

_LEGACY_MAX_TOKENS = 16
# Unsupported parameters, with the values at which they have no effect and so are accepted.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
}
_HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
)
Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _Schema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    content: dict[str, Any] = Field(alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class BaseRequest(_Strict):
    model: str | None = None
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    n: int = 1
    seed: int | None = None
    stop: str | list[str] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _Format = _Format(type="text")

    @property
    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    @property
    def listed_logprobs(self) -> int | None:
        """The number of top log-probabilities to list, or None if log-probabilities are off."""
        raise NotImplementedError

    @property
    def most_tokens(self) -> int | None:
        raise NotImplementedError

    def sampling(self) -> Sampling:
        form = self.response_format
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise BadRequest("json_schema goes with the type json_schema.", "response_format")
        if len(self.prompts) * self.n > MOST_CHOICES:
            raise BadRequest(f"A request may ask for {MOST_CHOICES} completions at most.", "n")
        free = {"type": "object"} if form.type == "json_object" else None
        return Sampling(
            max_tokens=self.most_tokens,
            temperature=self.temperature,
            top_k=None if self.top_k in (0, -1) else self.top_k,  # other servers' ways to say "all"
            top_p=self.top_p,
            n=self.n,
            seed=self.seed,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            top_logprobs=self.listed_logprobs or 0,
            json_schema=form.json_schema.content if form.json_schema else free,
        )


class ChatRequest(BaseRequest):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=100_000)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None

    @property
    def prompts(self) -> list[Prompt]:
        return [self.messages]

    @property
    def listed_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs or 0 if self.logprobs else None

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class TextRequest(BaseRequest):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = None

    @property
    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else given

    @property
    def listed_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def most_tokens(self) -> int | None:
        return _LEGACY_MAX_TOKENS if self.max_tokens is None else self.max_tokens


R = TypeVar("R", bound=BaseRequest)


def parse(kind: type[R], body: bytes) -> R:
    try:
        content = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise BadRequest("The body must be a JSON object.")
    given = {
        k: v
        for k, v in content.items()
        if v is not None and k not in _HARMLESS and v not in _NO_OP_VALUES.get(k, ())
    }
    if unknown := [key[:100] for key in given if key not in kind.model_fields]:
        raise BadRequest(
            f"{unknown[0]} is not supported here.", unknown[0], "unsupported_parameter"
        )
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        name = str(first["loc"][0])
        is_union = first["loc"][0] in ("prompt", "stop") and first["type"] != "missing"
        problem = "Input should be text, or a list of one kind" if is_union else first["msg"]
        place = name if is_union else ".".join(map(str, first["loc"]))[:200]
        raise BadRequest(f"{place}: {problem}.", name) from None


class ResponseBuilder:
    """Builds the OpenAI response to one request, either whole or as streamed chunks."""

    def __init__(self, request: BaseRequest, model: str, vocabulary: Vocabulary) -> None:
        self._request, self._vocabulary = request, vocabulary
        self._is_chat = isinstance(request, ChatRequest)
        kind = "chat.completion" + ".chunk" * request.stream if self._is_chat else "text_completion"
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head: Json = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind}
        self._head |= {"created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._offsets: Counter[int] = Counter()

    def of(self, deltas: Sequence[Delta], ended: Sequence[Completion] = ()) -> Json:
        """Return a response or a chunk. It includes the usage if `ended` is given."""
        usage = {"usage": self._usage(ended)} if ended else {}
        choices = [self._choice(each) for each in sorted(deltas, key=lambda x: x.choice)]
        return {**self._head, "choices": choices, **usage}

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.choice,
            "finish_reason": delta.finish_reason,
            "logprobs": None,
        }
        if self._request.listed_logprobs is not None:
            listed = self._chat_logprobs if self._is_chat else self._text_logprobs
            choice["logprobs"] = listed(delta)
        if not self._is_chat:
            return choice | {"text": delta.text}
        message = {"content": delta.text}
        if delta.choice not in self._begun:
            message["role"] = "assistant"
        self._begun.add(delta.choice)
        return choice | {"delta" if self._request.stream else "message": message}

    def _usage(self, completions: Sequence[Completion]) -> Json:
        """Count the tokens. A prompt counts once, however many completions it has."""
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

    def _chat_logprobs(self, delta: Delta) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = self._vocabulary.bytes_of(token)
            logprob = max(logprob, _MIN_LOGPROB)
            return {"token": self._text(token), "logprob": logprob, "bytes": list(raw)}

        rows = zip(delta.tokens, delta.logprobs, delta.top_logprobs, strict=True)
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top.items()]}
            for token, logprob, top in rows
        ]
        return {"content": content}

    def _text_logprobs(self, delta: Delta) -> Json:
        offsets = []
        for token in delta.tokens:
            offsets.append(self._offsets[delta.choice])
            # A character counts at its first byte.
            shown = b"" if token in self._vocabulary.hidden else self._vocabulary.bytes_of(token)
            self._offsets[delta.choice] += sum(x & 0xC0 != 0x80 for x in shown)
        tops = [
            {self._vocabulary.name_of(k): max(v, _MIN_LOGPROB) for k, v in x.items()}
            for x in delta.top_logprobs
        ]
        return {
            "tokens": [*map(self._vocabulary.name_of, delta.tokens)],
            "token_logprobs": delta.logprobs,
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
