"""A run folder's records, checked: it may be live, damaged, or edited by hand."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from paceline.diagnose.timelines.phases import PHASES, Phases
from paceline.spec.cluster.layout import Layout
from paceline.spec.errors import UserError
from paceline.spec.run.folder import RunFolder
from paceline.spec.run.result import unusual_steps

T = TypeVar("T")

_MOST_STEPS_OF_PHASES = 400
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
_Figure = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_Positive = Annotated[float, msgspec.Meta(ge=1e-12, le=1e30)]


class Plan(msgspec.Struct):
    layout: str
    micro_batches: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
    step_time_s: _Positive
    tokens_per_s: _Positive
    peak_memory_gib: _Positive
    time_parts_s: dict[str, _Figure]
    schedule: str | None = None
    stages_per_rank: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None


class Step(msgspec.Struct):
    step: _Count
    tokens: _Count
    step_time_s: _Positive
    peak_memory_gib: _Figure
    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    mfu: _Figure | None = None
    skipped: str | None = None
    flat_share: float | None = None


class Event(msgspec.Struct):
    """With the facts that any kind has and that are shown."""

    time: _Figure
    event: str
    step: _Count | None = None
    first_step: _Count | None = None
    rank: _Count | None = None
    ranks: _Count | list[_Count] | None = None
    host: str | None = None
    cause: str | None = None
    factor: _Positive | None = None
    loss: float | None = None
    stall_s: _Figure = 0
    idle_s: _Figure = 0
    lost_steps: _Count = 0


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    plan: Plan
    layout: Layout
    steps: list[Step]
    events: list[Event]
    steady: list[Step]
    """Those that were neither a job's first, skipped nor traced."""
    usual: list[Step]
    """The steady ones that followed the last plan."""
    phases: Phases | None

    def of(self, *kinds: str) -> list[Event]:
        return [each for each in self.events if each.event in kinds]


def read_run(folder: RunFolder) -> Run:
    try:
        plan = msgspec.convert(folder.plan(), Plan)
        steps, events = _sound(folder.metrics(), Step), _sound(folder.events(), Event)
        records = folder.phases(_MOST_STEPS_OF_PHASES)
    except ValueError as error:
        raise UserError(f"{folder.plan_file} is damaged: {error}.") from None
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
    since = max((x.step or 0 for x in events if x.event == "replanned"), default=0)
    unusual = unusual_steps([x.step for x in steps], map(msgspec.structs.asdict, events))
    steady = [x for x in steps if not x.skipped and x.step not in unusual]
    planned = [x for x in steps if x.step > since and not x.skipped]
    usual = [x for x in steady if x.step > since] or planned[-1:]
    layout = Layout.parse(plan.layout)
    return Run(folder, plan, layout, steps, events, steady, usual, _phases(records, usual, layout))


def _sound(records: list[dict[str, Any]], kind: type[T]) -> list[T]:
    found = []
    for record in records:
        try:
            found.append(msgspec.convert(record, kind))
        except ValueError:
            continue
    return found


def _phases(records: list[dict[str, Any]], usual: list[Step], layout: Layout) -> Phases | None:
    seconds = {x.step: x.step_time_s for x in usual}
    keys, rows = [*(f"{x}_us" for x in PHASES), "flops"], {}
    for record in records:
        try:
            step = msgspec.convert(record.get("step"), int)
            row = msgspec.convert([record.get(key) for key in keys], list[list[_Figure]])
        except ValueError:
            continue
        if step in seconds and all(len(each) == layout.devices for each in row):
            rows[step] = np.array(row)
    if not rows:
        return None
    *times, flops = np.stack([*rows.values()], 1)
    by_phase = {name: each / 1e6 for name, each in zip(PHASES, times, strict=True)}
    return Phases(np.array([*rows]), np.array([seconds[step] for step in rows]), by_phase, flops)
