"""Kill and stop a run at random moments, and hold its final weights against an unbroken run's.

A model of 4M parameters trains from scratch on two ranks. The seed fixes the faults and the steps
that they follow; the machine's timing decides where in a step or a save each one lands.

    python -m benchmarks.soak [--faults 50] [--seed 0] [--data TEXT.txt]
"""

import argparse
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.harness import SHARED, print_rows, print_table, write_small_model
from paceline.spec.run.folder import RunFolder
from paceline.spec.run.result import result_of

HANG_TIMEOUT_S = 4
STEPS_FOR_EACH_FAULT, SAVE_EVERY = 8, 3

FAULTS = {
    "A worker is killed": ("worker", signal.SIGKILL),
    "A worker is frozen": ("worker", signal.SIGSTOP),
    "The launcher is killed": ("launcher", signal.SIGKILL),
    "SIGTERM": ("launcher", signal.SIGTERM),
    "Ctrl-C": ("launcher", signal.SIGINT),
}
MOMENTS = ("in a step", "in a step", "in a save", "in a save", "while starting")


@dataclass
class Soak:
    broken: RunFolder
    unbroken: RunFolder
    moments: Counter[str] = field(default_factory=Counter)
    recovery_s: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """From each fault to the end of the next step."""

    @property
    def is_identical(self) -> bool:
        folders = (self.broken, self.unbroken)
        weights = {(each.model_dir / "model.safetensors").read_bytes() for each in folders}
        logs = {str([(m["step"], m["loss"], m["lr"]) for m in each.metrics()]) for each in folders}
        return len(weights) == len(logs) == 1


class Job:
    """A run that is given the same command again whenever its launcher has been ended."""

    def __init__(self, command: Sequence[str], folder: RunFolder) -> None:
        self._command, self.folder = [*command, f"--out={folder.path}"], folder
        self._log = folder.path.with_suffix(".log")
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log:
            self.launcher = psutil.Popen(self._command, stdout=log, stderr=log)

    def workers(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            nursery = self.launcher.children()
            return [worker for each in nursery for worker in each.children()]
        return []

    def wait_until(self, condition: Callable[[], object], timeout_s: float = 120) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if time.monotonic() > deadline or (
                self.launcher.poll() is not None and not condition()
            ):
                raise RuntimeError(f"The run did not go on:\n{self._log.read_text()[-3000:]}")
            time.sleep(0.002 if condition == self.is_saving else 0.03)

    def is_saving(self) -> bool:
        return any(self.folder.path.glob("checkpoints/.step-*.partial/*.distcp"))

    def step(self) -> int:
        metrics = self.folder.metrics()
        return int(metrics[-1]["step"]) if metrics else 0

    def strike(self, fault: str, chance: random.Random) -> None:
        """Returns once the next workers have been forked."""
        (victim, how), before = FAULTS[fault], self.workers()
        pick = chance.random()
        (self.launcher if victim == "launcher" else before[int(pick * len(before))]).send_signal(
            how
        )
        if victim == "launcher":
            self.launcher.wait(60)
            self.start()
        self.wait_until(lambda: len(now := self.workers()) == 2 and not {*now} & {*before})

    def wait_for_a_new_step(self, since: float) -> None:
        def has_stepped() -> bool:
            resumed = [each for each in self.folder.events("resumed") if each["time"] > since]
            return bool(resumed) and self.step() > resumed[-1]["step"]

        self.wait_until(has_stepped)


def soak(scratch: Path, flags: Sequence[str], faults: int, seed: int) -> Soak:
    steps = STEPS_FOR_EACH_FAULT * (faults + 4)
    command = [sys.executable, "-m", "paceline", "train", *flags, "--devices=2", f"--steps={steps}"]
    result = Soak(RunFolder(scratch / "broken"), RunFolder(scratch / "unbroken"))
    command.append("--set=health.respond=false")  # a response would change the rounding
    unbroken = [*command, "--save-every=0", f"--out={result.unbroken.path}"]
    subprocess.run(unbroken, check=True, capture_output=True, timeout=1800)
    step_s = statistics.median(each["step_time_s"] for each in result.unbroken.metrics())

    command += [f"--save-every={SAVE_EVERY}", f"--set=recovery.hang_timeout_s={HANG_TIMEOUT_S}"]
    chance, job = random.Random(seed), Job(command, result.broken)
    kinds = (
        chance.sample([*FAULTS] * faults, faults) if faults > len(FAULTS) else [*FAULTS][:faults]
    )
    moments = ["in a save", *chance.choices(MOMENTS, k=faults - 1), "in a step"]
    try:
        for number, fault in enumerate(kinds):
            if moments[number] != "while starting":
                due = STEPS_FOR_EACH_FAULT * number + chance.randint(1, STEPS_FOR_EACH_FAULT)
                job.wait_until(lambda: job.step() >= due)  # noqa: B023
            if moments[number] == "in a save":
                job.wait_until(job.is_saving)
            else:
                time.sleep(chance.uniform(0, step_s if moments[number] == "in a step" else 0.5))
            struck = time.time()
            job.strike(fault, chance)
            result.moments[moments[number]] += 1
            if moments[number + 1] != "while starting":
                job.wait_for_a_new_step(struck)
                result.recovery_s[fault].append(time.time() - struck)
        job.wait_until(lambda: job.launcher.poll() == 0, 600)
    finally:
        with suppress(psutil.Error):
            job.launcher.kill()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "data/text/shakespeare.txt")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_small_model(Path(name), arguments.data)
        flags = [f"--model={name}", f"--data={arguments.data}"]
        flags += ["--from-scratch", "--seq-len=64", "--batch-size=4", "--layout=fsdp=2"]
        result = soak(Path(name), [*flags, "--precision=fp32"], arguments.faults, arguments.seed)
        totals, is_identical = result_of(result.broken), result.is_identical
    print_table(
        [
            {
                "Fault": fault,
                "Timed": len(times),
                "Training again after, s: median": f"{statistics.median(times):.1f}",
                "Most": f"{max(times):.1f}",
            }
            for fault in FAULTS
            if (times := result.recovery_s[fault])
        ]
    )
    facts = {"Steps": totals.steps, "Taken again": totals.lost_steps}
    print_rows([{**result.moments, **facts, "Bit-identical": is_identical}])
    sys.exit(not is_identical)


if __name__ == "__main__":
    main()
