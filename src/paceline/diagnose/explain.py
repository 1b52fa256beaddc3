"""Detect the format of each file under some paths, read it, and run the analysis that fits."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paceline.diagnose import links
from paceline.diagnose.findings import Diagnosis, Recording
from paceline.diagnose.hangs import dumps
from paceline.diagnose.hangs import explain as hangs
from paceline.diagnose.hangs.dumps import Dump, is_dump, read_dump
from paceline.diagnose.logs import comparing as log_pairs
from paceline.diagnose.logs import explain as logs
from paceline.diagnose.logs import tables
from paceline.diagnose.logs.log import StepLog
from paceline.diagnose.logs.text import read_text_log
from paceline.diagnose.memory import explain as memory
from paceline.diagnose.memory.snapshots import is_snapshot, read_snapshot
from paceline.diagnose.runs import explain as runs
from paceline.diagnose.sources import InputFile, load_pickle
from paceline.diagnose.timelines import explain as timelines
from paceline.diagnose.timelines.simulation import read_operations
from paceline.diagnose.traces import explain as traces
from paceline.diagnose.traces.events import read_trace
from paceline.diagnose.traces.job import TracedJob, group_by_job
from paceline.diagnose.traces.replay import Change
from paceline.diagnose.traces.work import RankEvents
from paceline.spec.cluster.nccl_output import read_results
from paceline.spec.errors import UserError
from paceline.spec.run.folder import RunFolder
from paceline.spec.units import counted

UNDERSTOOD = (
    "Paceline understands these, gzipped or not: PyTorch profiler traces; ByteDance's timelines in "
    "Parquet; flight-recorder dumps; CUDA memory snapshots; step logs of Megatron, torchtitan and "
    "transformers; TensorBoard's event files; CSV and JSON lines with a step and its time or loss; "
    "nccl-tests output; and its own run folders."
)
_MAX_FILES, _MAX_NAMED_FAULTS = 100_000, 8
_TRACE = re.compile(
    r'"(?:traceEvents|schemaVersion|deviceProperties|distributedInfo)"\s*:|\A\s*\[\s*\{[^\]]{0,2000}"ph"'
)
_KNOWN_JSON = re.compile(
    r'"(?:log_history|step_interval|pg_config|pg_status|entries)"\s*:|\A\s*\[\s*\{'
)
_PICKLED = re.compile(rb"segments|device_traces|total_size|pg_config|entries")


@np.errstate(all="ignore")  # a damaged file's figures may overflow
def explain(paths: Sequence[Path], changes: Sequence[Change] = ()) -> Diagnosis:
    inputs = Inputs(paths)
    if changes and not inputs.works:
        raise UserError("--what-if needs profiler traces, and there are none here.")
    logged = [runs.explain(folder) for folder in inputs.runs]
    for path, (log, files) in inputs.logs.items():
        logs.explain(log, found := Recording("step_log", str(path), files))
        logged.append((found, log))
    recordings = [found for found, _ in logged]
    if len(logged) == 2:
        (first, one), (second, other) = logged
        recordings.append(log_pairs.compare(one, other, (first.name, second.name)))

    jobs = [TracedJob(works) for works in group_by_job(inputs.works)]
    recordings += [traces.explain(job, changes) for job in jobs]
    if len(jobs) == 2 and len(inputs.runs) != 1:
        names = recordings[-2].name, recordings[-1].name
        recordings.append(traces.compare((jobs[0], jobs[1]), names))
    recordings += map(hangs.explain, dumps.group_by_job(inputs.dumps))
    recordings += sorted(inputs.recordings, key=lambda x: -x.facts.get("peak_allocated_bytes", 0))
    return Diagnosis(recordings, inputs.warnings)


class Inputs:
    """The recordings found under some paths, sorted by kind."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.runs: list[RunFolder] = []
        self.works: list[RankEvents] = []
        self.dumps: list[Dump] = []
        self.logs: dict[Path, tuple[StepLog, list[str]]] = {}
        """Each step log, with the files that it was read from."""
        self.recordings: list[Recording] = []
        """The recordings that consist of one file, which are analysed as they are read."""
        self.warnings: list[str] = []
        self._seen: set[Path] = set()
        errors = [fault for path in paths for fault in self._load_path(path)]
        more = len(errors) - _MAX_NAMED_FAULTS
        errors = errors[:_MAX_NAMED_FAULTS] + [f"And {counted(more, 'more file')}."] * (more > 0)
        if not (self.runs or self.works or self.dumps or self.logs or self.recordings):
            raise UserError("\n".join(errors))
        self.warnings += errors

    def _load_path(self, path: Path) -> Iterator[str]:
        """Load every file under `path`. Errors are yielded, so one bad file hides no others."""
        # Path.exists would raise for a name that is too long.
        if not os.path.exists(path):  # noqa: PTH110
            raise UserError(f"{path} does not exist.")
        is_any = False
        for source in self._sources(path):
            try:
                is_known = self._load(source)
            except UserError as error:
                is_any = True
                yield str(error)
                continue
            is_any |= is_known
            is_trace = bool(self.works) and self.works[-1].trace.path == source.path
            if is_known and source.is_truncated and not is_trace:  # a trace warns by itself
                self.warnings.append(f"{source.path} is cut short, and was read as far as it goes.")
        if not (is_any or any(run.path.is_relative_to(path) for run in self.runs)):
            yield f"{path} {'holds' if path.is_dir() else 'is'} no recording. {UNDERSTOOD}"

    def _sources(self, path: Path) -> Iterator[InputFile]:
        if path.is_file():
            yield InputFile(path)
            return
        if not path.is_dir():
            raise UserError(f"{path} is not a file or a folder. Save it to a file first.")
        found: list[Path] = []
        for name, folders, files in os.walk(path, onerror=self._warn_unreadable):
            folders[:] = sorted(each for each in folders if not each.startswith("."))
            if {"plan.json", "run.toml"} <= {*files}:
                if (run := RunFolder(Path(name))) not in self.runs:
                    self.runs.append(run)
                folders[:] = [each for each in folders if each == "traces"]
                files = [each for each in files if each.endswith(".pickle")]
            found += [Path(name, each) for each in sorted(files) if not each.startswith(".")]
            if len(found) > _MAX_FILES:
                raise UserError(f"{path} is past the limit of {_MAX_FILES:,} files.")
        yield from (InputFile(each, is_named=False) for each in found if each.is_file())

    def _warn_unreadable(self, error: OSError) -> None:
        self.warnings.append(f"{error.filename} cannot be read: {error.strerror}.")

    def _load(self, source: InputFile) -> bool:
        """Load one file, and return whether it is a recording."""
        if (place := source.path.resolve()) in self._seen:
            return True
        head = source.head
        if head.startswith(b"PAR1"):
            is_known = self._load_operations(source)
        elif re.match(rb"\x80[\x02-\x05]", head):
            is_likely = source.is_named or _PICKLED.search(head) or len(head) < 1 << 16
            is_known = bool(is_likely) and self._load_data(load_pickle(source), source)
        elif b"brain.Event:" in head[12:128]:
            is_known = self._load_events(source)
        else:
            is_known = "\0" not in source.head_text[:1024] and self._load_text(source)
        if is_known:
            self._seen.add(place)
        return is_known

    def _load_events(self, source: InputFile) -> bool:
        """Load a TensorBoard event file. All those in a folder make one log."""
        log, files = self.logs.setdefault(source.path.parent, (StepLog("TensorBoard"), []))
        tables.read_events(source, log)
        files.append(str(source.path))
        if not log.values:
            del self.logs[source.path.parent]
        return bool(log.values)

    def _load_text(self, source: InputFile) -> bool:
        text = source.head_text.lstrip()
        if re.match(r'\{\s*"|\[\s*[{\]]', text):
            if _TRACE.search(text):
                return self._load_trace(source)
            if re.match(r"\{[^\n\r]*\}\s*(?:\Z|[\r\n]\{)", text) and not _KNOWN_JSON.search(text):
                return self._add_log(tables.read_json_lines(source), source)
            if _KNOWN_JSON.search(text):
                return self._load_data(_load_json(source), source)
        rows = read_results(text, source.path)[0] if "busbw" in text else []
        if rows:  # a job's log may begin with such a test
            links.explain(rows, self._record("nccl_tests", source))
        if self._add_log(tables.read_csv(source), source):
            return True
        return self._add_log(read_text_log(source.lines()), source) or bool(rows)

    def _load_trace(self, source: InputFile) -> bool:
        work = RankEvents(read_trace(source))
        if not len(work.all):
            raise UserError(f"{source.path} is a trace without any operators or kernels.")
        self.works.append(work)
        return True

    def _load_operations(self, source: InputFile) -> bool:
        if read := read_operations(source):
            found = self._record("timeline", source)
            found.warnings = read[1]
            timelines.explain(read[0], found)
        return bool(read)

    def _load_data(self, content: Any, source: InputFile) -> bool:
        if is_snapshot(content):
            memory.explain(read_snapshot(content, source), self._record("memory_snapshot", source))
        elif is_dump(content):
            self.dumps.append(read_dump(content, source))
        else:
            return source.head[:1] != b"\x80" and self._add_log(tables.read_json(content), source)
        return True

    def _add_log(self, log: StepLog | None, source: InputFile) -> bool:
        if log and (
            log.network or log.failures or log.values.get("loss") or len(log.step_times()[0])
        ):
            self.logs[source.path] = (log, [str(source.path)])
        return source.path in self.logs

    def _record(self, kind: str, source: InputFile) -> Recording:
        self.recordings.append(Recording(kind, str(source.path), [str(source.path)]))
        return self.recordings[-1]


def _load_json(source: InputFile) -> Any:
    try:
        return json.loads("".join(source.texts(tables.MAX_TABLE_BYTES)))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source.path} is damaged JSON: {error}.") from None
