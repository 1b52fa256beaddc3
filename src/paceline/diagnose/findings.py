"""What an analysis says of a recording."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from paceline.diagnose.exhibits import Exhibit, Span
from paceline.spec.units import duration

LEAST_SHARE = 0.02
"""Of the time or memory. Less is not worth a finding."""

KINDS = {
    "run": "Run",
    "traces": "Profiler traces",
    "timeline": "Timeline of operations",
    "flight_recorder": "Flight-recorder dumps",
    "memory_snapshot": "Memory snapshot",
    "step_log": "Step log",
    "nccl_tests": "nccl-tests",
    "comparison": "Comparison",
    "plan": "Plan",
}
"""The title of each kind of recording."""

Stake = Literal["time", "memory"]


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    advice: str
    """What to change, or what to record next."""
    share: float
    """That is at stake, from 0 to 1. The shares of two findings may overlap."""
    of: Stake
    recording: str


@dataclass
class Recording:
    """The files that belong together, such as one job's traces, and what they show."""

    kind: str
    name: str
    files: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, str] = field(default_factory=dict)
    """The few that sum it up."""
    exhibits: list[Exhibit] = field(default_factory=list)
    timeline: Callable[[], Iterable[tuple[str, Span]]] | None = None
    """Everything that ran, on one clock, each span with the name of its process."""

    def find(
        self, title: str, evidence: str, advice: str, share: float = 0, of: Stake = "time"
    ) -> None:
        share = round(min(max(float(share), 0), 1), 4)
        self.findings.append(Finding(title, evidence, advice, share, of, self.name))


class Diagnosis:
    def __init__(self, recordings: list[Recording], warnings: list[str]) -> None:
        self._recordings = recordings
        found = (finding for each in recordings for finding in each.findings)
        self.findings = sorted(found, key=lambda finding: -finding.share)
        """Those with most at stake come first."""
        self.warnings = [*warnings, *(line for each in recordings for line in each.warnings)]

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints. A fact at the top is that of the first recording to have it."""
        facts = {k: v for each in reversed(self._recordings) for k, v in each.facts.items()}
        recordings = [
            {"kind": each.kind, "name": each.name, "files": each.files} | each.facts
            for each in self._recordings
        ]
        lead = {"findings": [*map(asdict, self.findings)], "warnings": self.warnings}
        return lead | facts | {"recordings": recordings}


def recordings_of(diagnosis: Diagnosis) -> list[Recording]:
    """Their tables and charts are no part of the public API."""
    return diagnosis._recordings


def compare_steps(
    seconds: tuple[float, float], names: tuple[str, str], noun: str
) -> tuple[str, str, float]:
    """A title, the start of the evidence, and the share at stake."""
    before, after = seconds
    how = f"{abs(after / before - 1):.1%} {'longer' if after > before else 'shorter'}"
    evidence = f"It takes {duration(before)} in {names[0]}, and {duration(after)} in {names[1]}"
    return f"A step is {how} in the second {noun}", evidence, 1 - min(seconds) / max(seconds)


def short(name: str, most: int = 72) -> str:
    return name if len(name) <= most else f"{name[: most - 3]}..."
