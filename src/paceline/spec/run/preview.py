"""What a dry run shows."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Passage:
    text: str
    is_target: bool


@dataclass(frozen=True)
class RewardCheck:
    """How a reward scores the data's own answers."""

    name: str
    scored: int
    not_applicable: int
    failed: int
    mean: float | None
    least: float | None
    least_answer: str | None
    first_failure: str | None


@dataclass(frozen=True)
class Preview:
    rows: int
    examples: int
    held_out_examples: int
    tokens: int
    targets: int
    steps: int
    seq_len: int
    empty_rows: int
    too_long_rows: int
    """Left out for their length."""
    cut_rows: int
    notices: list[str]
    samples: list[list[Passage]]
    """A few examples, each as its text with and without targets in turn."""
    rewards: list[RewardCheck] = field(default_factory=list)
