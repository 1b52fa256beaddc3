"""OpenAI's requests. A parameter that would change the result and is not supported is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from paceline.inference.options import MOST_CHOICES, BadRequest, Sampling
from paceline.inference.vocabulary import Prompt

_LEGACY_MAX_TOKENS = 16
# Each is accepted with these values, with which it changes nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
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


class Request(_Strict):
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
        """How many of the likeliest tokens to list, if log-probabilities are wanted at all."""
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
            top_k=None if self.top_k in (0, -1) else self.top_k,  # as others write "all"
            top_p=self.top_p,
            n=self.n,
            seed=self.seed,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            top_logprobs=self.listed_logprobs or 0,
            json_schema=form.json_schema.content if form.json_schema else free,
        )


class ChatRequest(Request):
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


class TextRequest(Request):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = None

    @property
    def prompts(self) -> list[Prompt]:
        given: Any = self.prompt
        return (
            [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        )

    @property
    def listed_logprobs(self) -> int | None:
        return self.logprobs

    @property
    def most_tokens(self) -> int | None:
        return _LEGACY_MAX_TOKENS if self.max_tokens is None else self.max_tokens


R = TypeVar("R", bound=Request)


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
        if v is not None and k not in _HARMLESS and v not in _IDLE.get(k, ())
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
