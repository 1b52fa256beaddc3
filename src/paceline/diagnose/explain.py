"""Explain whatever is in some files and folders."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paceline.diagnose.findings import Diagnosis, Recording
from paceline.diagnose.hangs import dumps
from paceline.diagnose.hangs import explain as hangs
from paceline.diagnose.intake import Intake
from paceline.diagnose.logs import comparing as log_pairs
from paceline.diagnose.logs import explain as logs
from paceline.diagnose.runs import explain as runs
from paceline.diagnose.traces import comparing as trace_pairs
from paceline.diagnose.traces import explain as traces
from paceline.diagnose.traces.job import Job, into_jobs
from paceline.diagnose.traces.replay import Change
from paceline.spec.errors import UserError


@np.errstate(all="ignore")  # a damaged file's figures may overflow
def explain(paths: Sequence[Path], changes: Sequence[Change] = ()) -> Diagnosis:
    intake = Intake(paths)
    if changes and not intake.works:
        raise UserError("--what-if needs profiler traces, and there are none here.")
    logged = [runs.explain(folder) for folder in intake.runs]
    for path, (log, files) in intake.logs.items():
        logs.explain(log, found := Recording("step_log", str(path), files))
        logged.append((found, log))
    recordings = [found for found, _ in logged]
    if len(logged) == 2:
        (first, one), (second, other) = logged
        recordings.append(log_pairs.compare(one, other, (first.name, second.name)))

    jobs = [Job(works) for works in into_jobs(intake.works)]
    recordings += [traces.explain(job, changes) for job in jobs]
    if len(jobs) == 2 and len(intake.runs) != 1:
        recordings.append(
            trace_pairs.compare((jobs[0], jobs[1]), (recordings[-2].name, recordings[-1].name))
        )
    recordings += map(hangs.explain, dumps.into_jobs(intake.dumps))
    recordings += sorted(
        intake.recordings, key=lambda each: -each.facts.get("peak_allocated_bytes", 0)
    )
    return Diagnosis(recordings, intake.warnings)
