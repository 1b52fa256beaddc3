"""One rank's flight-recorder dump."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from paceline.diagnose.sources import Source
from paceline.spec.cluster.layout import MAX_DEVICES
from paceline.spec.errors import UserError

_PEERS = re.compile(r"(?:send|recv) (\d{1,7})(?:->|<-)(\d{1,7})")


class Frame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: int = 0


class Entry(msgspec.Struct):
    process_group: list[str | int]
    profiling_name: str = ""
    collective_seq_id: int | None = None
    seq_id: int = 0
    """What `collective_seq_id` was called until PyTorch 2.4."""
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
        """Of a send or a receive, by its place in the group."""
        match = _PEERS.search(self.profiling_name)
        return int(match[2]) if match else None

    @property
    def is_collective(self) -> bool:
        return not self.is_p2p and not self.operation.startswith(("send", "recv"))

    @property
    def is_unfinished(self) -> bool:
        """gloo's states say nothing."""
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


class Status(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _Content(msgspec.Struct):
    entries: list[Entry] = []
    pg_config: dict[str, _Group] = {}
    pg_status: dict[str, Status] = {}


@dataclass(frozen=True)
class Dump:
    path: Path
    rank: int
    entries: list[Entry]
    """Oldest first. A dump may hold only those that are unfinished."""
    members: dict[str, str | list[int]]
    """Of each group, unparsed: every rank of a large job repeats the same long lists."""
    status: dict[str, Status]
    """By `pg_id`, which counts this rank's own groups."""


def is_dump(content: Any) -> bool:
    return (
        isinstance(content, dict)
        and "version" in content
        and bool({"entries", "pg_config"} & content.keys())
    )


def read_dump(content: Any, source: Source) -> Dump:
    try:
        parsed = msgspec.convert(content, _Content, strict=False)
    except ValueError as error:
        raise UserError(f"{source.path} is a damaged flight-recorder dump: {error}.") from None
    if (rank := source.rank_in_name) is None or rank >= MAX_DEVICES:
        raise UserError(
            f"{source.path} is a flight-recorder dump, so its name must end in its rank."
        )
    _settle(parsed.entries)
    members = {name: each.ranks for name, each in parsed.pg_config.items()}
    return Dump(source.path, rank, parsed.entries, members, parsed.pg_status)


def into_jobs(dumps: Sequence[Dump]) -> list[list[Dump]]:
    """A job has one dump of each rank. Its nodes may each have a folder, or a name of their own."""
    parts: dict[tuple[Path, str], dict[int, Dump]] = defaultdict(dict)
    for dump in dumps:
        parts[dump.path.parent, "".join(dump.path.name.rsplit(str(dump.rank), 1))][dump.rank] = dump
    jobs: list[dict[int, Dump]] = []
    for part in parts.values():
        if (job := next((x for x in jobs if x.keys().isdisjoint(part)), None)) is None:
            jobs.append(job := {})
        job |= part
    return [[job[rank] for rank in sorted(job)] for job in jobs]


def _settle(entries: list[Entry]) -> None:
    """Mark what has finished but does not say so.

    A batch's sends and receives never change their state, and the entry that closes it has theirs.
    And a group's collectives finish in order.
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
