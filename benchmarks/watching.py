"""What watching costs a healthy run of two ranks, with a model of 4M parameters.

It is far below the difference between two runs, so its own calls are timed instead. Usage:

    python -m benchmarks.watching [--layout fsdp=2]
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import SHARED, print_table, write_small_model
from paceline import api
from paceline.launch.launcher import launch_workers
from paceline.run import worker
from paceline.run.resume import RunRequest
from paceline.runtime import garbage
from paceline.runtime.heartbeat import Heartbeat
from paceline.runtime.stopwatch import STOPWATCH
from paceline.runtime.world import World
from paceline.spec.run.folder import RunFolder
from paceline.train.callbacks.health import StragglerHandler

DATA, STEPS = SHARED / "data/text/shakespeare.txt", 30
PARTS: dict[str, list[tuple[object, str]]] = {
    "Timing the phases": [
        (STOPWATCH, name) for name in ("start", "enter", "leave", "stop", "read")
    ],
    "Detecting, deciding and recording": [(StragglerHandler, "on_step_end")],
    "Collecting garbage": [(garbage, "collect")],
}


def work(request: RunRequest, world: World, heart: Heartbeat) -> None:
    spent: Counter[str] = Counter()

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter_ns()
            result = function(*arguments)
            spent[part] += time.perf_counter_ns() - start
            return result

        return call

    for part, places in PARTS.items():
        for owner, name in places:
            setattr(owner, name, timed(part, getattr(owner, name)))
    worker.work(request, world, heart)
    if world.rank == 0:
        request.folder.record_event("timed", nanoseconds=spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", default="fsdp=2")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # for the workers to find `work`
    with tempfile.TemporaryDirectory() as name:
        write_small_model(Path(name), DATA)
        (run := RunFolder(Path(name, "run"))).path.mkdir()
        values = {"model.name": name, "model.from_scratch": True, "output.dir": str(run.path)}
        values |= {"data.train": str(DATA), "data.seq_len": 128, "training.batch_size": 24}
        values |= {"training.steps": STEPS, "parallel.layout": parser.parse_args().layout}
        request = RunRequest(api.load_settings(None, values | {"training.precision": "fp32"}))
        launch_workers(partial(work, request), "benchmarks.watching", run, 2)
        step_s = statistics.median(each["step_time_s"] for each in run.metrics())
        spent = run.events("timed")[0]["nanoseconds"]
    seconds = {
        part: total / STEPS / 1e9 for part, total in (spent | {"All": sum(spent.values())}).items()
    }
    print_table(
        [
            {
                "On rank 0": part,
                "ms": f"{each * 1e3:.2f}",
                f"Of a step of {step_s:.2f} s": f"{each / step_s:.2%}",
            }
            for part, each in seconds.items()
        ]
    )


if __name__ == "__main__":
    from benchmarks import watching  # as `work` must be pickled by that name

    watching.main()
