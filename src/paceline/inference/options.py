"""The settings of an engine, and the sampling parameters of a request."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from paceline.spec.errors import UserError

MOST_CHOICES, _MOST_TOP_LOGPROBS, _MOST_STOPS, _MOST_STOP_CHARS = 128, 20, 16, 256


class BadRequest(UserError):
    """An invalid request, with the `param` and the `code` of OpenAI's API."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A request's sampling parameters and stop conditions."""

    max_tokens: int | None = None
    """By default, as many as the context has room for."""
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_k: int | None = None
    """Sample only from this number of the likeliest tokens."""
    top_p: float = 1.0
    """Sample only from the likeliest tokens that make up this share of what `top_k` leaves."""
    n: int = 1
    """Completions for each prompt."""
    seed: int | None = None
    """The same seed gives the same random numbers, whatever else is in the batch."""
    stop: Sequence[str] = ()
    """Text that ends a completion, and is left out of it."""
    ignore_eos: bool = False
    """Go on past the model's stop tokens."""
    top_logprobs: int = 0
    """How many of the likeliest tokens to list at each position."""
    json_schema: Mapping[str, Any] | None = None
    """Generate only JSON that matches this schema."""

    def __post_init__(self) -> None:
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        object.__setattr__(self, "stop", stops)
        rules = {
            "max_tokens": (_is_within(self.max_tokens, 1), "from 1 up"),
            "temperature": (0 <= self.temperature <= 100, "from 0 to 100"),
            "top_k": (_is_within(self.top_k, 1), "from 1 up"),
            "top_p": (0 <= self.top_p <= 1, "from 0 to 1"),
            "n": (_is_within(self.n, 1, MOST_CHOICES), f"from 1 to {MOST_CHOICES}"),
            "seed": (_is_within(self.seed, -(2**63), 2**64 - 1), "a whole number of 64 bits"),
            "stop": (
                len(stops) <= _MOST_STOPS and all(0 < len(x) <= _MOST_STOP_CHARS for x in stops),
                f"up to {_MOST_STOPS} texts of 1 to {_MOST_STOP_CHARS} characters",
            ),
            "top_logprobs": (
                _is_within(self.top_logprobs, 0, _MOST_TOP_LOGPROBS),
                f"from 0 to {_MOST_TOP_LOGPROBS}",
            ),
            "ignore_eos": (not self.ignore_eos or self.json_schema is None, "off under a schema"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise BadRequest(f"{name} must be {rule}.", name)


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """How an engine holds its model and its cache, and how large its batches are."""

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    weight_bits: Literal[4, 8] | None = None
    """Quantize the blocks' matrices to this number of bits. Lossy."""
    devices: int = 1
    """The tensor-parallel size: GPUs if there are any, else processes."""
    cache_gib: float | None = None
    """The KV cache's size on each device. By default most of a GPU, or up to 2 GiB of a host."""
    max_len: int | None = None
    """The most tokens in a prompt and its completion. By default the model's context."""
    max_batch: int | None = None
    """Completions that run at once. By default 256 on a GPU and 64 on a CPU."""
    batch_tokens: int | None = None
    """Tokens in one step; a longer prompt goes in chunks. By default 4096, and 512 on a CPU."""
    prefix_cache: bool = True
    """Reuse the KV cache of a prefix that prompts share."""

    def __post_init__(self) -> None:
        for name in ("devices", "max_len", "max_batch", "batch_tokens"):
            if not _is_within(getattr(self, name), 1):
                raise UserError(f"--{name.replace('_', '-')} must be from 1 up.")
        if self.cache_gib is not None and not 0 < self.cache_gib < 1e6:
            raise UserError("--cache-gib must be above 0.")
        if self.precision not in ("auto", "fp32", "bf16") or self.weight_bits not in (None, 4, 8):
            raise UserError("--precision must be auto, fp32 or bf16, and --weight-bits 4 or 8.")


def _is_within(value: int | None, least: int, most: float = math.inf) -> bool:
    return value is None or (isinstance(value, int) and least <= value <= most)
