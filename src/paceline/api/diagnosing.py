"""Diagnose a run from its traces, logs and other records."""

import os
from collections.abc import Sequence
from pathlib import Path

from paceline.diagnose.findings import Diagnosis, recordings_of
from paceline.spec.errors import UserError

_Path = str | os.PathLike[str]


def diagnose(
    *paths: _Path,
    what_if: Sequence[str] = (),
    html: _Path | None = None,
    perfetto: _Path | None = None,
) -> Diagnosis:
    """Explain traces, timelines, dumps, snapshots, logs and run folders, known by their content.

    `what_if` has changes to replay the traces with, such as `network=2`. `html` and `perfetto` name
    files for the page and for the merged timeline. It needs neither torch nor a GPU.
    """
    from paceline.diagnose.explain import explain
    from paceline.diagnose.traces.replay import Change
    from paceline.report import files
    from paceline.report.perfetto import write_timeline

    if not paths:
        raise UserError("Give one or more files or folders.")
    changes = [Change.parse(each) for each in ([what_if] if isinstance(what_if, str) else what_if)]
    for each in filter(None, (html, perfetto)):
        files.require_replaceable(Path(each).expanduser())
    diagnosis = explain([Path(each).expanduser() for each in paths], changes)
    if perfetto:
        write_timeline(recordings_of(diagnosis), Path(perfetto).expanduser())
    if html:
        from paceline.report.page import write_page

        write_page(diagnosis, Path(html).expanduser())
    return diagnosis
