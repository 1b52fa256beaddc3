"""The restart loop: for workers on this machine, on Ray, or a run in this very process.

When workers fail, it finds the root cause, and decides whether to restart them.
"""

import logging
import signal
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from paceline.spec.cluster.hosts import host_name
from paceline.spec.errors import RunError, TryAgain, UserError
from paceline.spec.run.folder import RunFolder

logger = logging.getLogger(__name__)

Kind = Literal["mistake", "fatal", "retry", "error", "killed", "hung", "unreachable"]
"""`mistake`, `fatal` and `retry` are a worker's `UserError`, `RunError` and `TryAgain`."""

_KINDS = {UserError: "mistake", TryAgain: "retry", RunError: "fatal"}
_WAITING_PLACES = ("torch/distributed/", "paceline/parallel/", "paceline/runtime/")
_SHOWN_FRAMES = 6

# How many times in a row a fault may strike one step. Code that raises twice will raise again.
# Starting takes as long as many steps, so chance alone brings more faults to it.
_STRIKES_FOR_AN_ERROR, _STRIKES, _STRIKES_WHILE_STARTING = 2, 3, 8
_MOST_FAULTS_WITHOUT_PROGRESS = 25


@dataclass(frozen=True)
class Fault:
    kind: Kind
    cause: str
    """For an error, its traceback. Otherwise what happened to the rank, as in "was killed"."""
    rank: int
    step: int = 0
    host: str = ""
    stack: list[str] = field(default_factory=list)
    time: float = 0.0
    is_secondary: bool = False
    """Whether it looks like a secondary fault, which another worker's fault has caused."""
    collectives: dict[str, int] = field(default_factory=dict)
    """For a rank that hangs, the number of collectives that it has started in each group."""
    stop_reason: str | None = None
    """Why it ends the job, which may be empty; or None if the job restarts."""

    @property
    def headline(self) -> str:
        if self.kind in ("mistake", "fatal", "retry"):
            return self.cause
        who = f"Rank {self.rank}" + (f" on {self.host}" if self.host else "")
        when = f"at step {self.step:,}" if self.step else "while starting"
        return f"{who} {'failed' if self.kind == 'error' else self.cause} {when}."

    @property
    def details(self) -> str:
        if self.kind == "error":
            return f"\n{self.cause.strip()}"
        frames = "".join(f"\n    {frame}" for frame in self.stack[-_SHOWN_FRAMES:])
        return f" It was last seen in:{frames}" if frames else ""


def describe_error(error: Exception) -> dict[str, Any]:
    """The `kind`, `cause` and `is_secondary` of the fault that the error being handled makes."""
    if kind := next((name for each, name in _KINDS.items() if isinstance(error, each)), None):
        return {"kind": kind, "cause": str(error), "is_secondary": False}
    is_gloo = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    is_secondary = is_gloo or "DistError" in (each.__name__ for each in type(error).__mro__)
    return {"kind": "error", "cause": traceback.format_exc(), "is_secondary": is_secondary}


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"ended with exit status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def is_waiting(stack: Sequence[str]) -> bool:
    return bool(stack) and any(place in stack[-1] for place in _WAITING_PLACES)


def root_cause(faults: Sequence[Fault]) -> Fault:
    """The root cause among some faults. If all ranks hang, it is the one that differs."""
    if holder := _straggling_rank(faults):
        faults = [replace(holder, is_secondary=False), *(x for x in faults if x.kind != "hung")]
    places = Counter(tuple(fault.stack) for fault in faults)

    def rank(fault: Fault) -> tuple[bool, bool, int, float]:
        company = places[tuple(fault.stack)] if fault.kind == "hung" else 0
        return fault.is_secondary, fault.kind != "killed", company, fault.time

    return min(faults, key=rank)


def _straggling_rank(faults: Sequence[Fault]) -> Fault | None:
    """The rank that has not started a collective that its peers have, and waits for none itself.

    Under NCCL a waiting rank's stack is no help, since it blocks only at its next device sync.
    """
    counts: dict[str, list[int]] = defaultdict(list)
    for group, count in (each for fault in faults for each in fault.collectives.items()):
        counts[group].append(count)
    spans = {group: (min(each), max(each)) for group, each in counts.items()}
    behind = []
    for fault in faults:
        own = [(count, *spans[group]) for group, count in fault.collectives.items()]
        if any(n < most for n, _, most in own) and all(n == least for n, least, _ in own):
            behind.append(fault)
    return min(behind, key=lambda each: each.is_secondary, default=None)


def reason_to_stop(faults: Sequence[Fault], max_restarts: int | None) -> str | None:
    """Why the last of these faults ends the job, if it does."""
    last = faults[-1]
    if last.kind in ("mistake", "fatal"):
        return ""
    if last.kind == "retry":  # each try differs from the last, and the worker knows when to stop
        return None
    if max_restarts is not None and sum(each.kind != "retry" for each in faults) > max_restarts:
        return f"recovery.max_restarts is {max_restarts}." if max_restarts else ""
    is_own_error = last.kind == "error" and not last.is_secondary
    usual = _STRIKES if last.step else _STRIKES_WHILE_STARTING
    strikes = _STRIKES_FOR_AN_ERROR if is_own_error else usual
    if [(each.kind, each.step) for each in faults[-strikes:]] == [(last.kind, last.step)] * strikes:
        return f"The same fault came {strikes} times in a row, so the run stops."
    furthest = max(range(len(faults)), key=lambda number: faults[number].step)
    if len(faults) - furthest > _MOST_FAULTS_WITHOUT_PROGRESS:
        step = faults[furthest].step
        return f"The run has not got past step {step:,} in many tries, so it stops."
    return None


class Supervisor:
    def __init__(self, folder: RunFolder, max_restarts: int | None) -> None:
        self._folder, self._max_restarts, self._faults = folder, max_restarts, list[Fault]()

    def run(self, attempt: Callable[[], Fault | None]) -> None:
        """Repeat `attempt` until it returns no fault. Its faults must have been through `judge`."""
        while fault := attempt():
            self._faults.append(fault)
            if fault.kind == "mistake":
                raise UserError(fault.cause)
            if fault.stop_reason is not None:
                raise RunError(f"{fault.stop_reason} {fault.headline}".lstrip() + fault.details)
            details = " events.jsonl has its traceback." if fault.kind == "error" else fault.details
            again = "" if fault.kind == "retry" else " The workers start again."
            logger.warning("%s%s%s", fault.headline, again, details)

    def judge(self, fault: Fault) -> Fault:
        """Set the fault's `stop_reason`. With several nodes, the one that finds it decides."""
        reason = reason_to_stop([*self._faults, fault], self._max_restarts)
        return replace(fault, stop_reason=reason)

    def record(self, fault: Fault, is_out_of_memory: bool = False) -> None:
        """Record a fault's events, if the run folder is on this machine."""
        if fault.kind in ("mistake", "retry") or not self._folder.path.is_dir():
            return
        fields = {"rank": fault.rank, "step": fault.step, "host": fault.host or host_name()}
        if is_out_of_memory and fault.step:
            self._folder.record_event("out_of_memory", **fields)
        event = "failed" if fault.kind == "fatal" else "worker_lost"
        self._folder.record_event(event, **fields, cause=fault.cause, stack=fault.stack)
