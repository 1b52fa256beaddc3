"""Write all ranks' timelines as one file in Chrome's trace format, for ui.perfetto.dev."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from paceline.diagnose.findings import Recording
from paceline.report import files
from paceline.spec.errors import UserError

_EVENTS_PER_BATCH = 4096


def write_timeline(recordings: Sequence[Recording], path: Path) -> None:
    timed = [each for each in recordings if each.timeline]
    if not timed:
        raise UserError(
            "--perfetto needs profiler traces or a table of operations, and there are none here."
        )
    files.write(path, _parts(_events(timed)))


def _parts(events: Iterator[dict[str, Any]]) -> Iterator[str]:
    yield f'{{"otherData": {{"note": "{files.MARK}"}}, "traceEvents": [\n'
    separator = ""
    while some := list(islice(events, _EVENTS_PER_BATCH)):
        yield separator + json.dumps(some)[1:-1]
        separator = ",\n"
    yield "\n]}\n"


def _events(recordings: Sequence[Recording]) -> Iterator[dict[str, Any]]:
    processes: dict[str, int] = {}
    threads: dict[tuple[int, str], int] = {}
    for recording in recordings:
        assert recording.timeline
        for process, span in recording.timeline():
            name = process + f" of {recording.name}" * (len(recordings) > 1)
            if (pid := processes.get(name)) is None:
                pid = processes[name] = len(processes) + 1
                yield _naming("process_name", name, pid=pid)
            if (tid := threads.get((pid, span.row))) is None:
                tid = threads[pid, span.row] = len(threads) + 1
                yield _naming("thread_name", span.row, pid=pid, tid=tid)
            yield {
                "ph": "X",
                "cat": span.kind,
                "name": span.label,
                "pid": pid,
                "tid": tid,
                "ts": round(span.start_ms * 1e3, 3),
                "dur": round((span.end_ms - span.start_ms) * 1e3, 3),
            }


def _naming(kind: str, name: str, **ids: int) -> dict[str, Any]:
    return {"ph": "M", "name": kind, **ids, "args": {"name": name}}
