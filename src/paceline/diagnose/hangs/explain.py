"""Turn a job's flight-recorder dumps into facts, findings and a table."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from paceline.diagnose.findings import Recording, Table, truncate
from paceline.diagnose.hangs.dumps import Dump, Entry
from paceline.diagnose.hangs.waiting import Culprit, Fault, WaitGraph
from paceline.spec.units import counted, named, runs_of

_FAULTS: dict[Fault, tuple[str, str, str]] = {
    "absent": (
        "never called the collective that the others wait in",
        "No communication is under way there, so the host is stuck or has gone another way.",
        "Take a stack with `py-spy dump`, and read the log there for an error. The usual "
        "causes are a data loader, a lock, or a branch that only some ranks take.",
    ),
    "stalled": (
        "stopped seeing collectives finish",
        "Peers have finished collectives that are unfinished there, so the GPU or the process has "
        "failed.",
        "Look for an Xid error in `dmesg` and a CUDA error in the log there, and leave that "
        "GPU out.",
    ),
    "silent": (
        "left no dump, and the job waits for nobody else",
        "Every member that left one has called it.",
        "That process is probably dead or frozen. Read its log and its machine's `dmesg`, or give "
        "its dump if there is one.",
    ),
    "mismatched": (
        "called another collective than the rest of the group",
        "Its operation, size or type differs from that of other members' calls of that number.",
        "Find the branch or the shape that depends on the rank or its data. "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call.",
    ),
    "out_of_order": (
        "made calls in another order than the peers",
        "Each side waits in a call that the other has yet to make.",
        "Make all ranks call them in one order.",
    ),
    "unstarted": (
        "called the stuck collective, but the GPU never began it",
        "Other members' GPUs have begun it, so an earlier kernel is stuck there.",
        "Look for an Xid error in `dmesg`, or attach cuda-gdb to see which kernel runs.",
    ),
}
_MAX_ROWS = 16


def explain(dumps: Sequence[Dump]) -> Recording:
    found = Recording("flight_recorder", str(dumps[0].path.parent), [str(x.path) for x in dumps])
    waiting = WaitGraph(dumps)
    culprits = [each.rank for each in waiting.culprits]
    if waiting.missing:
        found.warnings.append(f"{found.name} has no dump of {named('rank', waiting.missing)}.")
    first = _stuck_collective(waiting)
    found.facts = {
        "culprit_ranks": culprits,
        "waiting_ranks": sorted(waiting.stuck.keys() - culprits),
        "missing_ranks": waiting.missing,
        "stuck_collective": first
        and {
            "operation": first.operation,
            "group": first.group,
            "number": first.number,
            "ranks": waiting.members[first.group],
        },
    }
    found.summary = {
        "Dumps": f"{len(dumps):,}",
        "Stuck": counted(len(waiting.stuck), "rank"),
        "At the root": runs_of(culprits) or "unknown",
    }
    if culprits:
        _report_culprits(first, waiting, found)
    else:
        _without_culprit(first, waiting, found)
    found.panels.append(_waiting_table(waiting))
    return found


def _report_culprits(first: Entry | None, waiting: WaitGraph, out: Recording) -> None:
    """Add one finding for each kind of fault."""
    by_fault: dict[Fault, list[Culprit]] = defaultdict(list)
    for culprit in waiting.culprits:
        by_fault[culprit.fault].append(culprit)
    others = counted(len(out.facts["waiting_ranks"]), "other rank")
    for fault, some in by_fault.items():
        what, why, advice = _FAULTS[fault]
        entry = first if first and fault == "stalled" else some[0].entry
        if waiting.missing and fault != "silent":
            unknown = named("rank", waiting.missing).capitalize()
            advice += f" {unknown} may be at fault too: give those dumps."
        out.add_finding(
            f"{named('rank', [each.rank for each in some]).capitalize()} {what}",
            f"The job is stuck in {_call_name(entry, waiting)}{_call_inputs(entry)}. {why} "
            f"That holds up {others}.",
            advice,
            1,
        )


def _waiting_table(waiting: WaitGraph) -> Table:
    places: dict[str, list[int]] = defaultdict(list)
    for rank, entry in sorted(waiting.stuck.items()):
        places[_call_name(entry, waiting)].append(rank)
    rows = [{"Waiting in": place, "Ranks": runs_of(ranks)} for place, ranks in places.items()]
    more = f"And {len(rows) - _MAX_ROWS:,} more." * (len(rows) > _MAX_ROWS)
    return Table("Each rank's oldest unfinished call", rows[:_MAX_ROWS], more)


def _stuck_collective(waiting: WaitGraph) -> Entry | None:
    """Pick the call to report, preferring one in which healthy ranks wait for a culprit."""
    culprits = {each.rank for each in waiting.culprits}
    innocent = (x for rank, x in waiting.stuck.items() if rank not in culprits and x.is_collective)
    nearest = (each for each in innocent if not culprits.isdisjoint(waiting.members[each.group]))
    return next(chain(nearest, (x.entry for x in waiting.culprits), waiting.stuck.values()), None)


def _without_culprit(entry: Entry | None, waiting: WaitGraph, out: Recording) -> None:
    if entry is None:
        return out.add_finding(
            "No collective is unfinished in these dumps",
            "All ranks that left one have called the same collectives.",
            "If the job is stuck, it is outside communication: take each rank's stack with `py-spy "
            "dump`. If the dumps are empty, set TORCH_FR_BUFFER_SIZE=2000.",
        )
    advice = (
        f"Give the dumps of {named('rank', waiting.missing)} too."
        if waiting.missing
        else "Suspect the network or NCCL. Run again with NCCL_DEBUG=WARN, and with "
        "TORCH_NCCL_ENABLE_TIMING=1 to see which GPUs begin it. `paceline probe` tests the links."
    )
    evidence = f"The first is in {_call_name(entry, waiting)}{_call_inputs(entry)}."
    title = "The job is stuck, and these dumps single out no rank"
    return out.add_finding(title, evidence, advice, 1)


def _call_name(entry: Entry, waiting: WaitGraph) -> str:
    members = waiting.members[entry.group]
    purpose = str(entry.process_group[1]) if len(entry.process_group) > 1 else "undefined"
    group = f"group {entry.group}" if purpose in ("undefined", "") else truncate(purpose, 48)
    if entry.peer is not None and entry.peer < len(members):
        way = "a send to" if entry.operation.startswith("send") else "a receive from"
        return f"{way} rank {members[entry.peer]} in {group}"
    return f"{truncate(entry.operation, 40)} #{entry.number} of {group} ({named('rank', members)})"


def _call_inputs(entry: Entry) -> str:
    shape = "".join("x".join(map(str, each[:8])) for each in entry.input_sizes[:1])
    given = f", on {shape} {''.join(entry.input_dtypes[:1])}" * bool(shape)
    return given + f", called from {entry.caller}" * bool(entry.caller)
