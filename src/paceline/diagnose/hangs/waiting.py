"""Who waits for whom in a stuck job, and so who is at the root of it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from paceline.diagnose.hangs.dumps import Dump, Entry, parse_members

Fault = Literal["absent", "stalled", "silent", "mismatched", "out_of_order", "unstarted"]

# No member can finish one of these before all have begun it.
_SYMMETRIC = (
    "all_reduce",
    "allreduce",
    "all_gather",
    "allgather",
    "reduce_scatter",
    "all_to_all",
    "barrier",
)
_MOST_APART = 1000
_SAME_SIZED = ("all_reduce", "allreduce", "_all_gather_base", "_reduce_scatter_base", "broadcast")


@dataclass(frozen=True)
class Culprit:
    rank: int
    fault: Fault
    entry: Entry
    """What others are stuck in for its sake."""


class Waiting:
    def __init__(self, dumps: Sequence[Dump]) -> None:
        self._dumps = {each.rank: each for each in dumps}
        self._calls: dict[str, dict[int, dict[int, Entry]]] = defaultdict(lambda: defaultdict(dict))
        """By group, number and rank."""
        self._reached: dict[str, dict[int, int]] = defaultdict(dict)
        """By group and rank: the last collective that it has called."""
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
        self._laggards: dict[tuple[str, int], list[int]] = {}
        stuck = ((dump.rank, self._first_stuck(dump)) for dump in dumps)
        self.stuck = {rank: entry for rank, entry in stuck if entry}

    @cached_property
    def culprits(self) -> list[Culprit]:
        found = self._stalled() | self._mismatched()
        waits = {
            (x.group, x.number, x.peer): x for rank, x in self.stuck.items() if rank not in found
        }
        for entry in sorted(waits.values(), key=lambda each: not each.is_collective):
            for rank in self._awaited(entry):
                if rank in self._dumps and rank not in self.stuck:
                    found.setdefault(rank, Culprit(rank, "absent", entry))
        for rule in (self._left_behind, self._silent, self._out_of_order, self._unstarted):
            found = found or rule()
        return [found[rank] for rank in sorted(found)]

    def _read_statuses(self) -> None:
        """A dump of only the unfinished calls is silent on a collective that its rank has done."""
        for group, calls in self._calls.items():
            entry = next(iter(calls[max(calls)].values()))
            for rank in self.members[group]:
                if rank not in self._dumps or rank in self._reached[group]:
                    continue
                # Members mostly give a group one id, and another group's count would be far off.
                status = self._dumps[rank].status.get(str(entry.pg_id))
                if status and abs(status.last_enqueued_collective - entry.number) < _MOST_APART:
                    self._reached[group][rank] = status.last_enqueued_collective
                    self._finished[rank][group] = status.last_completed_collective

    def _first_stuck(self, dump: Dump) -> Entry | None:
        entry = next(
            (each for each in dump.entries if each.is_unfinished and each.operation != "coalesced"),
            None,
        )
        if entry or not dump.entries or not dump.entries[-1].profiling_name.startswith("gloo"):
            return entry
        last = [each for each in dump.entries if each.is_collective][-1:]
        return next(
            (each for each in last if self._awaited(each) or len(self._signatures(each)) > 1), None
        )

    def _awaited(self, entry: Entry) -> list[int]:
        """A send's or a receive's peer, or the members that have not called a collective."""
        members, reached = self.members[entry.group], self._reached[entry.group]
        if not entry.is_collective:
            return [] if entry.peer is None else members[entry.peer : entry.peer + 1]
        if (key := (entry.group, entry.number)) not in self._laggards:
            self._laggards[key] = [rank for rank in members if reached.get(rank, -1) < entry.number]
        return self._laggards[key]

    def _stalled(self) -> dict[int, Culprit]:
        """Peers have finished a later collective with it, yet it has not seen this one finish."""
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
        """All of its peers have finished the collective that it is in."""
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
        """The ranks that have made each kind of call under this number."""
        ranks = defaultdict(list)
        for rank, each in self._calls[entry.group][entry.number].items():
            sized = (each.input_sizes, each.input_dtypes) if each.operation in _SAME_SIZED else ""
            ranks[f"{each.operation} {sized}"].append(rank)
        return ranks

    def _mismatched(self) -> dict[int, Culprit]:
        """If no call has a majority, all are named."""
        found: dict[int, Culprit] = {}
        for entry in self._stuck_collectives():
            kinds = sorted(self._signatures(entry).values(), key=len, reverse=True)
            has_majority = len(kinds) == 1 or len(kinds[0]) > len(kinds[1])
            odd = kinds[1:] if has_majority else kinds
            calls = self._calls[entry.group][entry.number]
            found |= {
                rank: Culprit(rank, "mismatched", calls[rank]) for ranks in odd for rank in ranks
            }
        return found

    def _silent(self) -> dict[int, Culprit]:
        """Ranks without a dump, if they are few and nobody else is awaited."""
        found: dict[int, Culprit] = {}
        for entry in self.stuck.values():
            if (awaited := self._awaited(entry)) and not any(x in self._dumps for x in awaited):
                found |= {rank: Culprit(rank, "silent", entry) for rank in awaited}
        return found if len(self.missing) <= max(len(self._dumps) // 3, 1) else {}

    def _out_of_order(self) -> dict[int, Culprit]:
        """Ranks wait for each other in different collectives. The fewer are taken to be wrong."""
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
        """All have called it, but a few GPUs never got to it."""
        found: dict[int, Culprit] = {}
        for entry in self._stuck_collectives():
            calls = self._calls[entry.group][entry.number]
            behind = [
                rank
                for rank, each in calls.items()
                if each.state == "scheduled" and self.stuck.get(rank) is each
            ]
            if any(each.state == "started" for each in calls.values()):
                found |= {rank: Culprit(rank, "unstarted", entry) for rank in behind}
        return found

    def _stuck_collectives(self) -> list[Entry]:
        return [*{(x.group, x.number): x for x in self.stuck.values() if x.is_collective}.values()]


def _finished(dump: Dump) -> dict[str, int]:
    """The last collective of each group that it is known to have finished."""
    last: dict[str, int] = {}
    for entry in reversed(dump.entries):
        if entry.is_collective and entry.is_unfinished:
            last[entry.group] = entry.number - 1
        elif entry.is_collective and entry.state == "completed":
            last.setdefault(entry.group, entry.number)
    return last
