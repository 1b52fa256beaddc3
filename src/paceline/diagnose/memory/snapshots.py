"""One device's memory, followed back from the state in which its snapshot was taken."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

import msgspec
import numpy as np

from paceline.diagnose.arrays import Floats, Ints
from paceline.diagnose.sources import Source
from paceline.spec.errors import UserError

_Bytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
_LIBRARY = re.compile(r"[/\\](?:torch|triton|einops|contextlib\.py)(?:[/\\]|$)|^<frozen")
_BACKWARD = re.compile(r"(\w{1,60}Backward\d?|AccumulateGrad)::apply")
_MOST_FRAMES = 512

EARLIER, NO_STACK = "before the record began", "no recorded stack"


class Block(msgspec.Struct):
    size: _Bytes
    state: str = ""
    address: int | None = None
    requested_size: _Bytes | None = None
    frames: Any = None


class Segment(msgspec.Struct):
    total_size: _Bytes
    address: int = 0
    device: int = 0
    is_expandable: bool = False
    blocks: list[Block] = []


class Action(msgspec.Struct, gc=False):
    action: str
    addr: int = 0
    size: _Bytes = 0
    time_us: float = 0
    device_free: _Bytes = 0
    frames: Any = None


class _Content(msgspec.Struct):
    segments: list[Segment] = []
    device_traces: list[list[Action]] = []


@dataclass(frozen=True)
class History:
    """Moment 0 is before the first action, and moment n after the nth."""

    device: int
    actions: list[Action]
    segments: list[Segment]
    sizes: Ints
    """Of each allocation, as it was asked for."""
    born: Ints
    died: Ints
    """The first moment without it, which for one that is left is past the last."""
    frames: list[Any]
    allocated: Ints
    """At each moment."""
    reserved: Ints

    @property
    def seconds(self) -> Floats | None:
        times = np.array([each.time_us for each in [*self.actions[:1], *self.actions]])
        is_usable = (
            len(times) and times[0] > 0 and np.isfinite(times).all() and times[-1] > times[0]
        )
        return (times - times[0]) / 1e6 if is_usable else None

    def live_at(self, moment: int) -> Ints:
        return np.flatnonzero((self.born <= moment) & (moment < self.died))

    def by_site(self, allocations: Ints) -> tuple[Counter[str], Counter[str]]:
        """The bytes, and how many allocations."""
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


def read_snapshot(content: Any, source: Source) -> History:
    """Of the device that ran out, or else of that with the highest peak."""
    try:
        parsed = msgspec.convert(
            {"segments": content} if isinstance(content, list) else content, _Content
        )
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


def _history(device: int, actions: list[Action], segments: list[Segment]) -> History:
    """Backwards, since the record is a ring that may have lost its beginning."""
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
    freeing = (
        "free_completed" if any(x.action == "free_completed" for x in actions) else "free_requested"
    )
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
    return History(
        device,
        actions,
        segments,
        sizes,
        born,
        died,
        [row[3] for row in rows],
        changes.cumsum()[:-1],
        reserved,
    )


def call_site(frames: Any) -> str:
    """The innermost line of the user's own code, or else the best that there is."""
    fallback = ""
    for frame in islice(frames, _MOST_FRAMES) if isinstance(frames, list) else ():
        file, name, line = (
            frame.get(key) if isinstance(frame, dict) else None
            for key in ("filename", "name", "line")
        )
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
