"""`paceline diagnose` beside HolisticTraceAnalysis, and on a trace of 1 GB.

HTA needs pandas 2, so it has an environment of its own:

    python -m venv /tmp/hta && /tmp/hta/bin/pip install HolisticTraceAnalysis==0.5.0 'pandas<3'
    python -m benchmarks.diagnosing --hta /tmp/hta/bin/python
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import SHARED, isolated, print_rows

JOB = SHARED / "data/recordings/kineto/nanogpt_8xh100"
# Only what gives the figures under `ranks`. Paceline also replays the job, five times.
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
"""
DIAGNOSE = [sys.executable, "-m", "paceline", "diagnose", "--json"]


def measure(command: Sequence[str]) -> tuple[float, float]:
    """Seconds from start to end, and the largest process's peak memory in MB."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def write_long_trace(source: Path, path: Path, size_bytes: float) -> None:
    """A real trace's events over and over, each time later and with new correlations."""
    trace = json.loads(gzip.decompress(source.read_bytes()))
    events = trace.pop("traceEvents")
    timed = [each for each in events if each["ph"] == "X"]
    period_us = max(x["ts"] + x["dur"] for x in timed) - min(x["ts"] for x in timed)
    with path.open("w") as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [')
        while True:
            file.write(json.dumps(events)[1:-1])
            if file.tell() >= size_bytes:
                break
            file.write(",")
            for each in events:
                each["ts"] = round(each["ts"] + period_us, 3)
                if "correlation" in each.get("args", ()):
                    each["args"]["correlation"] += 1_000_000
        file.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hta", required=True, help="the Python that has HTA")
    commands = {"HTA": [parser.parse_args().hta, "-c", HTA], "Paceline": DIAGNOSE}
    turns = [{name: measure([*x, str(JOB)])[0] for name, x in commands.items()} for _ in range(5)]
    medians = {name: statistics.median(each[name] for each in turns) for name in commands}
    print_rows(
        [
            {JOB.name: name, "s": f"{x:.2f}", "Against Paceline": f"{x / medians['Paceline']:.1f}x"}
            for name, x in medians.items()
        ]
    )
    rows = []
    for size in (1e8, 1e9):
        with tempfile.TemporaryDirectory() as name:
            isolated(
                write_long_trace, JOB / "rank-0.json.gz", path := Path(name, "long.json"), size
            )
            (seconds, peak), size_mb = measure([*DIAGNOSE, str(path)]), path.stat().st_size / 1e6
        rows.append(
            {"Trace, MB": f"{size_mb:,.0f}", "s": f"{seconds:.1f}", "Peak, MB": f"{peak:,.0f}"}
        )
    print_rows(rows)


if __name__ == "__main__":
    main()
