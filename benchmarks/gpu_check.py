"""Check Paceline on one GPU, with no network: the tests, a short run, and then the benchmarks.

With `--small` it does little of each, so that the script itself can be tried on a CPU. Usage:

    python -m benchmarks.gpu_check [--small]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import write_small_model
from paceline.runtime.backend import gpu_count
from paceline.spec.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
_TIMEOUT_S = 450


class Failed(Exception):
    pass


def run(*arguments: str) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
    try:
        done = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"It took over {_TIMEOUT_S} s.") from None
    if done.returncode:
        raise Failed(done.stdout + done.stderr)
    return done.stdout


def tests(path: Path) -> str:
    flags = [
        "-q",
        "--tb=short",
        "--show-capture=no",
        "-p",
        "no:cacheprovider",
        "-m",
        "gpu",
        *["--gpu"] * bool(gpu_count()),
    ]
    return run("pytest", str(path), *flags).splitlines()[-1]


def short_run(steps: int) -> str:
    """Learn the manual by heart, stop, and go on from the checkpoint with more savings."""
    with tempfile.TemporaryDirectory() as name:
        model, out = Path(name), Path(name, "run")
        text = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
        (data := model / "manual.txt").write_text(text)
        write_small_model(model, data)
        command = ["paceline", "train", f"--model={model}", f"--data={data}", f"--out={out}"]
        command += ["--from-scratch", "--seq-len=64", "--lr=2e-3", f"--set=data.cache_dir={name}"]
        run(*command, f"--steps={steps // 2}", "--save-every=4")
        savings = ["--recompute=selective", "--set=training.offload_optimizer=true"]
        run(*command, f"--steps={steps}", "--save-every=4", "--accept-changes", *savings)
        losses = [each["loss"] for each in RunFolder(out).metrics()]
        if (
            len(losses) != steps
            or not losses[-1] < losses[0]
            or not RunFolder(out).events("resumed")
        ):
            raise Failed(f"It did not resume and learn. The losses: {losses}")
    return f"the loss fell from {losses[0]:.2f} to {losses[-1]:.2f} in {steps} steps"


def attempt(name: str, check: Callable[[], str]) -> bool:
    start = time.monotonic()
    try:
        outcome, is_sound = check(), True
    except Failed as failure:
        outcome, is_sound = f"FAILED\n{failure}", False
    print(f"{name} ({time.monotonic() - start:.0f} s): {outcome}", flush=True)
    return is_sound


def main(is_small: bool) -> None:
    if not (gpu_count() or is_small):
        sys.exit(f"The PyTorch of {sys.executable} sees no GPU. `--small` tries this on a CPU.")
    start = time.monotonic()
    files = [each for each in ROOT.glob("tests/*/test_*.py") if "mark.gpu" in each.read_text()]
    files = [ROOT / "tests/kernels/test_dispatch.py"] if is_small else sorted(files)
    checks = {str(each.relative_to(ROOT)): partial(tests, each) for each in files}
    checks["A short run"] = partial(short_run, 8 if is_small else 100)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(attempt, checks, checks.values()))
    for script in ("benchmarks.kernels", "benchmarks.whole_step"):  # each has the GPU to itself
        results.append(attempt(script, partial(run, script, *["--small"] * is_small)))
    print(f"{sum(results)} of {len(results)} parts passed in {time.monotonic() - start:.0f} s.")
    sys.exit(not all(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="only try the script")
    main(parser.parse_args().small)
