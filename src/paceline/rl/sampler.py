"""All that the loop asks of a generation engine. Tokens go in, and tokens come out."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol


class Request(NamedTuple):
    number: int
    group: int
    """Requests of one group begin alike, and so belong on one engine."""
    tokens: list[int]
    max_tokens: int
    seed: int


class Sampled(NamedTuple):
    tokens: list[int]
    """With the one that ended it."""
    log_probs: list[float]
    """After the temperature."""
    has_stopped: bool
    """Whether it ended by itself, and was not cut off."""


class Report(NamedTuple):
    number: int
    length: int
    """So far."""
    result: Sampled | None


class Sampler(Protocol):
    def advance(self, new: Sequence[Request], dropped: Collection[int]) -> list[Report]:
        """Take these on, give those up, and work for a moment. This tells of those that grew."""
        ...
