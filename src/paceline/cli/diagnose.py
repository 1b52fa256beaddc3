"""`paceline diagnose`."""

import argparse
import json
import shutil
import sys
import textwrap

from paceline import api
from paceline.cli.output import print_table
from paceline.spec.terminal import printable

HELP = "say why a job is slow, stuck or out of memory, from its traces, dumps or logs"

_MAX_FINDINGS, _MAX_DETAILED, _WIDEST = 12, 4, 110


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="files or folders, in any known format")
    add("--html", metavar="FILE", help="also write the report as one page")
    add("--perfetto", metavar="FILE", help="write all ranks' traces as one, on one clock")
    add(
        "--what-if",
        action="append",
        default=[],
        metavar="CHANGE",
        help="replay traces with a speed (network=2, host=2, op:gemm=1.5) or a healthy rank=3",
    )


def run(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("what_if", "html", "perfetto")}
    diagnosis = api.diagnose(*arguments.paths, **options)
    for warning in diagnosis.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    if arguments.json:
        print(json.dumps(diagnosis.as_dict(), indent=2))
    else:
        _print(diagnosis)
    for path in filter(None, (arguments.html, arguments.perfetto)):
        print(f"Wrote {printable(path)}.", file=sys.stderr)


def _print(diagnosis: "api.Diagnosis") -> None:
    from paceline.diagnose.findings import KINDS, Table, recordings_of

    recordings, findings = recordings_of(diagnosis), diagnosis.findings
    for place, each in enumerate(findings[:_MAX_FINDINGS], 1):
        stake = f" [{each.share:.{int(each.share < 0.1)}%} of the {each.of}]" * bool(each.share)
        _print_wrapped(f"{place}. {each.title}{stake}", "", "   ")
        where = [f"In: {each.recording}"] * (len(recordings) > 1)
        for line in (*where, each.evidence, f"Next: {each.advice}"):
            _print_wrapped(line, "   ", "   ")
        print()
    if not findings:
        print("Nothing here costs 2% of the time or the memory.\n")
    elif len(findings) > _MAX_FINDINGS:
        print(f"--json has {len(findings) - _MAX_FINDINGS:,} more findings.\n")
    for recording in recordings:
        _print_wrapped(f"{KINDS[recording.kind]}: {recording.name}")
        _print_wrapped("; ".join(f"{name}: {value}" for name, value in recording.summary.items()))
        for table in recording.panels if len(recordings) <= _MAX_DETAILED else ():
            if isinstance(table, Table) and table.rows and not table.is_detail:
                print()
                _print_wrapped(f"{table.title}. {table.note}")
                print_table(table.rows)
        print()


def _print_wrapped(text: str, first: str = "", later: str = "") -> None:
    width = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    for line in textwrap.wrap(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    ):
        print(line)
