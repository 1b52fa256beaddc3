"""Two ranks, of which one shares its core with a busy process for a while.

A model of 4M parameters takes 24 examples a step. It runs three times: healthy, reporting only, and
responding. Usage:

    python -m benchmarks.slow_rank [--layout dp=2]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import SHARED, print_table, write_small_model
from benchmarks.hogs import sharing_cores_with
from paceline.spec.run_folder import RunFolder

DATA, START, END, STEPS = SHARED / "data/text/shakespeare.txt", 8, 28, 42


def train(model: Path, layout: str, is_slowed: bool, responds: bool) -> RunFolder:
    folder = RunFolder(Path(tempfile.mkdtemp(dir=model)))
    command = [sys.executable, "-m", "paceline", "train", f"--model={model}", f"--data={DATA}"]
    command += [f"--out={folder.path}", "--from-scratch", "--precision=fp32", "--seq-len=128"]
    command += ["--batch-size=24", "--lr=1e-3", f"--steps={STEPS}", f"--layout={layout}"]
    command += ["--save-every=0", f"--set=health.respond={str(responds).lower()}"]
    with subprocess.Popen(command, stdout=sys.stderr) as job:

        def wait_for(step: int) -> None:
            while len(folder.metrics()) < step and job.poll() is None:
                time.sleep(0.05)

        if is_slowed:
            wait_for(START)
            pids = {each["rank"]: each["pid"] for each in folder.events("worker_started")}
            with sharing_cores_with(pids[1]):
                wait_for(END)
    assert job.returncode == 0
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", default="dp=2")
    layout, rows = parser.parse_args().layout, []
    ways = {"Healthy": (False, True), "Reporting only": (True, False), "Responding": (True, True)}
    with tempfile.TemporaryDirectory() as name:
        write_small_model(Path(name), DATA)
        runs = {label: train(Path(name), layout, *way) for label, way in ways.items()}
        healthy = [each["loss"] for each in runs["Healthy"].metrics()]
        for label, run in runs.items():
            steps, found = run.metrics(), run.events("slow_rank")
            slow = [each["step_time_s"] for each in steps[START:END]]
            drift = max(
                abs(each["loss"] / loss - 1) for each, loss in zip(steps, healthy, strict=True)
            )
            flops = run.phases()[-1]["flops"]
            rows.append(
                {
                    "Run": label,
                    "Named": ", ".join(
                        f"rank {e['rank']} ({e['cause']}) in step {e['step'] - START}"
                        for e in found
                    ),
                    "Step while slow, s: mean": f"{statistics.mean(slow):.3f}",
                    "In the second half": f"{statistics.mean(slow[len(slow) // 2 :]):.3f}",
                    "Rank 1's last share": f"{flops[1] / sum(flops):.0%}",
                    "Most change in a loss": f"{drift:.0e}",
                }
            )
    print_table(rows)


if __name__ == "__main__":
    main()
