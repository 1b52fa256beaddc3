"""Work out which ranks wait for which in a hung job, and so which ranks caused the hang."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from paceline.diagnose.hangs.dumps import Dump, Entry, parse_members

Fault = Literal["absent", "stalled", "silent", "mismatched", "out_of_order", "unstarted"]

# No member can finish one of these collectives before all members have begun it.
_SYMMETRIC = (
    "all_reduce",
    "allreduce",
    "all_gather",
    "allgather",
    "reduce_scatter",
    "all_to_all",
    "barrier",
)
_MAX_SEQ_GAP = 1000
_SAME_SIZED = ("all_reduce", "allreduce", "_all_gather_base", "_reduce_scatter_base", "broadcast")


@dataclass(frozen=True)
class Culprit:
    rank: int
    fault: Fault
    entry: Entry  # the call in which other ranks are stuck because of this rank


class WaitGraph:
    def __init__(self, dumps: Sequence[Dump]) -> None:
        self._dumps = {each.rank: each for each in dumps}
        self._calls: dict[str, dict[int, dict[int, Entry]]] = defaultdict(lambda: defaultdict(dict))
        """The collective calls, by group, sequence number and rank."""
        self._reached: dict[str, dict[int, int]] = defaultdict(dict)
        """The sequence number of the last collective called, by group and rank."""
        for dump in dumps:
            for entry in dump.entries:
                reached = self._reached[entry.group]
                reached.setdefault(dump.rank, 0)
                if entry.is_collective:
                    self._calls[entry.group][entry.number][dump.rank] = entry
                    reached[dump.rank] = max(reached[dump.rank], entry.number)
        stated = {group: ranks for dump in dumps for group, ranks in dump.members.items()}
        self.members = {
            group: parse_members(stated.get(group, "")) or sorted(seen)
            for group, seen in self._reached.items()
        }
        known = {rank for ranks in stated.values() for rank in parse_members(ranks)}
        self.missing = sorted((known | {*range(max(self._dumps))}) - self._dumps.keys())
        if "0" in self.members and not parse_members(stated.get("0", "")):
            self.members["0"] = sorted([*self._dumps, *self.missing])  # the default group
        self._finished = {dump.rank: _finished(dump) for dump in dumps}
        self._read_statuses()
        self._late_ranks: dict[tuple[str, int], list[int]] = {}
        stuck = ((dump.rank, self._first_stuck(dump)) for dump in dumps)
        self.stuck = {rank: entry for rank, entry in stuck if entry}

    @cached_property
    def culprits(self) -> list[Culprit]:
        found = self._stalled() | self._mismatched()
        others = (x for rank, x in self.stuck.items() if rank not in found)
        waits = {(x.group, x.number, x.peer): x for x in others}
        for entry in sorted(waits.values(), key=lambda each: not each.is_collective):
            for rank in self._awaited(entry):
                if rank in self._dumps and rank not in self.stuck:
                    found.setdefault(rank, Culprit(rank, "absent", entry))
        for rule in (self._left_behind, self._silent, self._out_of_order, self._unstarted):
            found = found or rule()
        return [found[rank] for rank in sorted(found)]

    def _read_statuses(self) -> None:
        """Fill in each rank's progress from `pg_status`, for dumps of only unfinished calls."""
        for group, calls in self._calls.items():
            entry = next(iter(calls[max(calls)].values()))
            for rank in self.members[group]:
                if rank not in self._dumps or rank in self._reached[group]:
                    continue
                # Members usually share a group's id, and another group's count is far off.
                status = self._dumps[rank].status.get(str(entry.pg_id))
                if status and abs(status.last_enqueued_collective - entry.number) < _MAX_SEQ_GAP:
                    self._reached[group][rank] = status.last_enqueued_collective
                    self._finished[rank][group] = status.last_completed_collective

    def _first_stuck(self, dump: Dump) -> Entry | None:
        unfinished = (each for each in dump.entries if each.is_unfinished)
        entry = next((each for each in unfinished if each.operation != "coalesced"), None)
        if entry or not dump.entries or not dump.entries[-1].profiling_name.startswith("gloo"):
            return entry
        last = [each for each in dump.entries if each.is_collective][-1:]
        return next((x for x in last if self._awaited(x) or len(self._signatures(x)) > 1), None)

    def _awaited(self, entry: Entry) -> list[int]:
        """Return the peer of a send or receive, or the members yet to call a collective."""
        members, reached = self.members[entry.group], self._reached[entry.group]
        if not entry.is_collective:
            return [] if entry.peer is None else members[entry.peer : entry.peer + 1]
        if (key := (entry.group, entry.number)) not in self._late_ranks:
            self._late_ranks[key] = [x for x in members if reached.get(x, -1) < entry.number]
        return self._late_ranks[key]

    def _stalled(self) -> dict[int, Culprit]:
        """Find ranks with an unfinished collective although peers have finished a later one."""
        finished: dict[str, int] = {}
        for own in self._finished.values():
            finished |= {group: max(finished.get(group, 0), last) for group, last in own.items()}
        return {
            dump.rank: Culprit(dump.rank, "stalled", entry)
            for dump in self._dumps.values()
            for entry in reversed(dump.entries)
            if entry.is_unfinished and any(word in entry.operation for word in _SYMMETRIC)
            if entry.number < finished.get(entry.group, 0)
        }

    def _left_behind(self) -> dict[int, Culprit]:
        """Find ranks that are stuck in a collective that all their peers have finished."""
        return {
            rank: Culprit(rank, "stalled", entry)
            for rank, entry in self.stuck.items()
            if entry.is_collective and entry.is_unfinished and len(self.members[entry.group]) > 1
            if all(
                self._finished.get(peer, {}).get(entry.group, -1) >= entry.number
                for peer in self.members[entry.group]
                if peer != rank
            )
        }

    def _signatures(self, entry: Entry) -> dict[str, list[int]]:
        """Group the ranks by what they called under this entry's sequence number."""
        ranks = defaultdict(list)
        for rank, each in self._calls[entry.group][entry.number].items():
            sized = (each.input_sizes, each.input_dtypes) if each.operation in _SAME_SIZED else ""
            ranks[f"{each.operation} {sized}"].append(rank)
        return ranks

    def _mismatched(self) -> dict[int, Culprit]:
        """Find ranks whose call differs from the majority's. With no majority, blame them all."""
        found: dict[int, Culprit] = {}
        for entry in self._stuck_collectives():
            kinds = sorted(self._signatures(entry).values(), key=len, reverse=True)
            has_majority = len(kinds) == 1 or len(kinds[0]) > len(kinds[1])
            odd = kinds[1:] if has_majority else kinds
            calls = self._calls[entry.group][entry.number]
            found |= {x: Culprit(x, "mismatched", calls[x]) for ranks in odd for x in ranks}
        return found

    def _silent(self) -> dict[int, Culprit]:
        """Find ranks without a dump, if they are few and no other rank is awaited."""
        found: dict[int, Culprit] = {}
        for entry in self.stuck.values():
            if (awaited := self._awaited(entry)) and not any(x in self._dumps for x in awaited):
                found |= {rank: Culprit(rank, "silent", entry) for rank in awaited}
        return found if len(self.missing) <= max(len(self._dumps) // 3, 1) else {}

    def _out_of_order(self) -> dict[int, Culprit]:
        """Find ranks that wait for each other in different calls. The minority is blamed."""
        company = Counter((x.group, x.number) for x in self.stuck.values())
        found: dict[int, Culprit] = {}
        for entry in self._stuck_collectives():
            here = company[entry.group, entry.number]
            for rank in self._awaited(entry):
                other = self.stuck.get(rank)
                is_mutual = other and any(
                    self.stuck.get(x, other).group == entry.group for x in self._awaited(other)
                )
                if other and is_mutual and company[other.group, other.number] <= here:
                    found[rank] = Culprit(rank, "out_of_order", entry)
        for rank, entry in self.stuck.items():  # or both of a pair receive first, or both send
            peers = [] if entry.is_collective else self._awaited(entry)
            for other in filter(None, map(self.stuck.get, peers)):
                if other.operation[:4] == entry.operation[:4] and self._awaited(other) == [rank]:
                    found[rank] = Culprit(rank, "out_of_order", entry)
        return found

    def _unstarted(self) -> dict[int, Culprit]:
        """Find ranks that enqueued the collective, but whose GPU never started it."""
        found: dict[int, Culprit] = {}
        for entry in self._stuck_collectives():
            calls = self._calls[entry.group][entry.number]
            scheduled = (rank for rank, each in calls.items() if each.state == "scheduled")
            behind = [rank for rank in scheduled if self.stuck.get(rank) is calls[rank]]
            if any(each.state == "started" for each in calls.values()):
                found |= {rank: Culprit(rank, "unstarted", entry) for rank in behind}
        return found

    def _stuck_collectives(self) -> list[Entry]:
        return [*{(x.group, x.number): x for x in self.stuck.values() if x.is_collective}.values()]


def _finished(dump: Dump) -> dict[str, int]:
    """Return, for each group, the last collective that this rank is known to have finished."""
    last: dict[str, int] = {}
    for entry in reversed(dump.entries):
        if entry.is_collective and entry.is_unfinished:
            last[entry.group] = entry.number - 1
        elif entry.is_collective and entry.state == "completed":
            last.setdefault(entry.group, entry.number)
    return last
