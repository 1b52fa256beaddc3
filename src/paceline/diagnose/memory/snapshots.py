"""Rebuild a device's allocation history from a memory snapshot, and find leaks in it."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

import msgspec
import numpy as np

from paceline.diagnose.arrays import Floats, Ints, group_indices
from paceline.diagnose.sources import InputFile
from paceline.spec.errors import UserError

_Bytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
_LIBRARY = re.compile(r"[/\\](?:torch|triton|einops|contextlib\.py)(?:[/\\]|$)|^<frozen")
_BACKWARD = re.compile(r"(\w{1,60}Backward\d?|AccumulateGrad)::apply")
_MAX_FRAMES = 512

EARLIER, NO_STACK = "before the record began", "no recorded stack"
_MIN_STEPS = 3
_MIN_SPREAD = 0.6  # the share of the history that the steps must cover
_MAX_UNEVEN = 0.2  # the share by which a step's length may differ from the median


class MemoryBlock(msgspec.Struct):
    size: _Bytes
    state: str = ""
    address: int | None = None
    requested_size: _Bytes | None = None
    frames: Any = None


class MemorySegment(msgspec.Struct):
    total_size: _Bytes
    address: int = 0
    device: int = 0
    is_expandable: bool = False
    blocks: list[MemoryBlock] = []


class AllocatorEvent(msgspec.Struct, gc=False):
    action: str
    addr: int = 0
    size: _Bytes = 0
    time_us: float = 0
    device_free: _Bytes = 0
    frames: Any = None


class _Snapshot(msgspec.Struct):
    segments: list[MemorySegment] = []
    device_traces: list[list[AllocatorEvent]] = []


@dataclass(frozen=True)
class History:
    """One device's allocations over time. Moment 0 is the start, and moment n follows action n."""

    device: int
    actions: list[AllocatorEvent]
    segments: list[MemorySegment]
    sizes: Ints
    """The requested bytes of each allocation. `born`, `died` and `frames` are indexed alike."""
    born: Ints
    died: Ints  # the first moment after the free, or one past the last moment if it was never freed
    frames: list[Any]
    allocated: Ints  # the bytes in use at each moment
    reserved: Ints

    @property
    def seconds(self) -> Floats | None:
        times = np.array([each.time_us for each in [*self.actions[:1], *self.actions]])
        is_usable = len(times) and np.isfinite(times).all() and 0 < times[0] < times[-1]
        return (times - times[0]) / 1e6 if is_usable else None

    def live_at(self, moment: int) -> Ints:
        return np.flatnonzero((self.born <= moment) & (moment < self.died))

    def by_site(self, allocations: Ints) -> tuple[Counter[str], Counter[str]]:
        """Return the bytes and the number of these allocations for each call site."""
        sizes, counts = Counter[str](), Counter[str]()
        for each in allocations.tolist():
            site = call_site(self.frames[each])
            site = EARLIER if self.actions and not (self.frames[each] or self.born[each]) else site
            sizes[site] += int(self.sizes[each])
            counts[site] += 1
        return sizes, counts


def is_snapshot(content: Any) -> bool:
    if isinstance(content, list):  # torch.cuda.memory_snapshot() gives only the segments
        return bool(content) and isinstance(content[0], dict) and "total_size" in content[0]
    return isinstance(content, dict) and "segments" in content


def read_snapshot(content: Any, source: InputFile) -> History:
    """Return the history of the device that ran out of memory, or else had the highest peak."""
    try:
        whole = {"segments": content} if isinstance(content, list) else content
        parsed = msgspec.convert(whole, _Snapshot)
    except ValueError as error:
        raise UserError(f"{source.path} is a damaged memory snapshot: {error}.") from None
    traces = {device: actions for device, actions in enumerate(parsed.device_traces) if actions}
    histories = [
        _history(device, traces.get(device, []), [x for x in parsed.segments if x.device == device])
        for device in sorted({*traces, *(each.device for each in parsed.segments)})
    ]
    if not histories:
        raise UserError(
            f"{source.path} is a memory snapshot of a process that had allocated nothing."
        )
    return max(
        histories,
        key=lambda each: (any(x.action == "oom" for x in each.actions), int(each.allocated.max())),
    )


def _history(device: int, actions: list[AllocatorEvent], segments: list[MemorySegment]) -> History:
    """Replay the actions backwards, since they are a ring buffer that may have lost its start."""
    last = len(actions)
    rows: list[list[Any]] = []  # size, born, died and frames
    live: dict[int, list[Any]] = {}
    for segment in segments:
        address = segment.address
        for block in segment.blocks:
            if block.state.startswith("active"):
                size = block.size if block.requested_size is None else block.requested_size
                rows.append([size, 0, last + 1, block.frames])
                live[address if block.address is None else block.address] = rows[-1]
            address += block.size
    has_completions = any(x.action == "free_completed" for x in actions)
    freeing = "free_completed" if has_completions else "free_requested"
    grown = np.zeros(last + 1, np.int64)
    for moment, each in zip(range(last, 0, -1), reversed(actions), strict=True):
        if each.action == "alloc" and (row := live.pop(each.addr, None)):
            row[1], row[3] = moment, each.frames
        elif each.action in (freeing, "free"):
            rows.append([each.size, 0, moment, None])
            live[each.addr] = rows[-1]
        elif each.action.startswith("segment_"):
            grown[moment] = each.size if each.action.endswith(("_alloc", "_map")) else -each.size
    sizes, born, died = (np.array([row[n] for row in rows], np.int64) for n in range(3))
    changes = np.zeros(last + 2, np.int64)
    np.add.at(changes, born, sizes)
    np.add.at(changes, died, -sizes)
    reserved = grown.cumsum() - grown.sum() + sum(each.total_size for each in segments) % (1 << 62)
    frames, allocated = [row[3] for row in rows], changes.cumsum()[:-1]
    return History(device, actions, segments, sizes, born, died, frames, allocated, reserved)


def call_site(frames: Any) -> str:
    """Return the innermost line of user code in a stack, or else the most useful frame."""
    fallback = ""
    for frame in islice(frames, _MAX_FRAMES) if isinstance(frames, list) else ():
        fields = frame if isinstance(frame, dict) else {}
        file, name, line = map(fields.get, ("filename", "name", "line"))
        if not (isinstance(file, str) and isinstance(name, str) and isinstance(line, int)):
            continue
        if file.endswith((".py", ".ipynb")) or file.startswith("<"):
            site = "/".join(re.split(r"[/\\]", file)[-2:]) + f":{line % (1 << 32)} in {name}"
            if not _LIBRARY.search(file):
                return site
            fallback = fallback or site
        elif "::apply" in name and (node := _BACKWARD.search(name)):
            return f"the backward pass ({node[1]})"
    return fallback or ("a stack without Python" if frames else NO_STACK)


@dataclass(frozen=True)
class Growth:
    moments: Ints  # the same moment in each step
    bytes_per_step: int
    kept: Ints  # the allocations that were made after the first step and never freed


def find_growth(history: History) -> Growth | None:
    """Infer the steps, which a snapshot does not mark, and measure the growth per step.

    A step is the longest period at which some allocation recurs through most of the history.
    """
    made = np.flatnonzero(history.born > 0)
    stacks = (history.frames[n] for n in made)
    depths = [len(each) if isinstance(each, list) else 0 for each in stacks]
    kinds = history.sizes[made] * 1024 + np.minimum(np.array(depths, np.int64), 1023)
    recurring = (np.sort(history.born[made[rows]]) for rows in group_indices(kinds).values())
    regular = [each for each in recurring if _is_regular(each, len(history.actions))]
    if not regular:
        return None
    moments = min(regular, key=lambda each: (len(each), history.allocated[each].sum()))
    # The first step also allocates the optimizer state, so it is skipped.
    rises = np.diff(history.allocated[moments])[1:]
    is_left = history.died > len(history.actions)
    kept = np.flatnonzero(is_left & (history.born >= moments[1]) & (history.born < moments[-1]))
    is_growing = (rises > 0).mean() > 0.5 and len(kept)
    return Growth(moments, int(rises.mean()) if is_growing else 0, kept)


def _is_regular(moments: Ints, count: int) -> bool:
    if len(moments) < _MIN_STEPS:
        return False
    periods = np.diff(moments)
    period = np.median(periods)
    is_even = (np.abs(periods[1:] - period) <= _MAX_UNEVEN * period).all()
    return bool(is_even and period * len(moments) >= _MIN_SPREAD * count)
