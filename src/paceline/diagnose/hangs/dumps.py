"""Parse one rank's flight-recorder dump."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from paceline.diagnose.sources import InputFile
from paceline.spec.cluster.layout import MAX_DEVICES
from paceline.spec.errors import UserError

_PEERS = re.compile(r"(?:send|recv) (\d{1,7})(?:->|<-)(\d{1,7})")


class Frame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: int = 0


class Entry(msgspec.Struct):
    """One recorded collective, send or receive."""

    process_group: list[str | int]
    profiling_name: str = ""
    collective_seq_id: int | None = None
    seq_id: int = 0  # the name of `collective_seq_id` before PyTorch 2.4
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    pg_id: int = -1
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    frames: Any = None

    @property
    def group(self) -> str:
        return str(self.process_group[0]) if self.process_group else ""

    @property
    def number(self) -> int:
        return self.seq_id if self.collective_seq_id is None else self.collective_seq_id

    @property
    def operation(self) -> str:
        return self.profiling_name.rpartition(":")[2]

    @property
    def peer(self) -> int | None:
        """The other side of a send or receive, as a rank within the group."""
        match = _PEERS.search(self.profiling_name)
        return int(match[2]) if match else None

    @property
    def is_collective(self) -> bool:
        return not self.is_p2p and not self.operation.startswith(("send", "recv"))

    @property
    def is_unfinished(self) -> bool:
        """Whether the call is still pending. gloo records no useful state, so it never is."""
        return self.state != "completed" and not self.profiling_name.startswith("gloo")

    @property
    def caller(self) -> str:
        """The innermost frame outside PyTorch, if stacks were recorded."""
        try:
            frames = msgspec.convert(self.frames or [], list[Frame])
        except ValueError:
            return ""
        own = (x for x in frames if x.filename.endswith(".py") and "/torch/" not in x.filename)
        return next((f"{x.filename}:{x.line} in {x.name}" for x in own), "")


class _Group(msgspec.Struct):
    ranks: str | list[int] = ""


class GroupStatus(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _DumpFile(msgspec.Struct):
    entries: list[Entry] = []
    pg_config: dict[str, _Group] = {}
    pg_status: dict[str, GroupStatus] = {}


@dataclass(frozen=True)
class Dump:
    path: Path
    rank: int
    entries: list[Entry]
    """The calls, oldest first. A dump may hold only the unfinished ones."""
    members: dict[str, str | list[int]]
    """Each group's ranks, unparsed, because every rank of a large job repeats the same lists."""
    status: dict[str, GroupStatus]
    """Each group's progress, by `pg_id`, which numbers only this rank's own groups."""


def is_dump(content: Any) -> bool:
    is_versioned = isinstance(content, dict) and "version" in content
    return is_versioned and bool({"entries", "pg_config"} & content.keys())


def read_dump(content: Any, source: InputFile) -> Dump:
    try:
        parsed = msgspec.convert(content, _DumpFile, strict=False)
    except ValueError as error:
        raise UserError(f"{source.path} is a damaged flight-recorder dump: {error}.") from None
    if (rank := source.rank_in_name) is None or rank >= MAX_DEVICES:
        raise UserError(
            f"{source.path} is a flight-recorder dump, so its name must end in its rank."
        )
    _mark_completed(parsed.entries)
    members = {name: each.ranks for name, each in parsed.pg_config.items()}
    return Dump(source.path, rank, parsed.entries, members, parsed.pg_status)


def group_by_job(dumps: Sequence[Dump]) -> list[list[Dump]]:
    """Group dumps into jobs, with one per rank. Each node may use its own folder or prefix."""
    parts: dict[tuple[Path, str], dict[int, Dump]] = defaultdict(dict)
    for dump in dumps:
        parts[dump.path.parent, "".join(dump.path.name.rsplit(str(dump.rank), 1))][dump.rank] = dump
    jobs: list[dict[int, Dump]] = []
    for part in parts.values():
        if (job := next((x for x in jobs if x.keys().isdisjoint(part)), None)) is None:
            jobs.append(job := {})
        job |= part
    return [[job[rank] for rank in sorted(job)] for job in jobs]


def _mark_completed(entries: list[Entry]) -> None:
    """Mark the entries that have completed although their state does not say so.

    The sends and receives of a batch never change state: the "coalesced" entry that closes the
    batch has it. Also, a group's collectives complete in order.
    """
    closing, finished = None, set()
    for entry in reversed(entries):
        if entry.operation == "coalesced":
            closing = entry
        elif closing and entry.group == closing.group and not entry.is_collective:
            entry.state = closing.state
        else:
            closing, is_stale = None, entry.retired and entry.state == "scheduled"
            if entry.group in finished if entry.is_collective else is_stale:
                entry.state = "completed"
            elif entry.is_collective and entry.state == "completed":
                finished.add(entry.group)


def parse_members(ranks: str | list[int]) -> list[int]:
    numbers = map(int, re.findall(r"\d{1,7}", ranks)) if isinstance(ranks, str) else ranks
    return [each for each in numbers if 0 <= each < MAX_DEVICES]
