"""Predictions beside Paceline's own runs on this machine, each after its own `probe`.

Three sizes of model train from scratch on one rank and on two, in the layout that `auto` picks.

    python -m benchmarks.own_runs [--data TEXT.txt] [--rounds 3]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.harness import MODEL, SHARED, print_table
from paceline.spec.model.source import locate_model
from paceline.spec.run.folder import RunFolder

# SmolLM2-135M and two smaller models: (layers, width, heads, KV heads, feed-forward width), steps.
SIZES = {
    "16M": ((4, 256, 4, 2, 768), 8),
    "38M": ((12, 384, 6, 2, 1024), 6),
    "135M": ((30, 576, 9, 3, 1536), 4),
}
KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
)


def paceline(*arguments: str) -> Any:
    command = [sys.executable, "-m", "paceline", *arguments, "--json"]
    return json.loads(subprocess.check_output(command))


def probe_and_train(scratch: Path, size: str, devices: int, flags: list[str]) -> dict[str, Any]:
    source, (shape, steps) = locate_model(MODEL, weights=False), SIZES[size]
    model, cluster, out = scratch / "model", scratch / "cluster.toml", scratch / "run"
    shutil.copytree(source.folder, model, ignore=shutil.ignore_patterns("*.safetensors"))
    (model / "config.json").write_text(
        json.dumps(source.config | dict(zip(KEYS, shape, strict=True)))
    )
    paceline("probe", f"--devices={devices}", f"--out={cluster}")
    flags = [*flags, f"--model={model}", f"--out={out}", f"--cluster={cluster}", f"--steps={steps}"]
    run = paceline(
        "train", *flags, f"--devices={devices}", "--from-scratch", "--seq-len=256", "--batch-size=4"
    )
    return {**run, "layout": RunFolder(out).plan()["layout"]}


def row(size: str, runs: list[dict[str, Any]]) -> dict[str, str]:
    """For each figure, the round with the median error, and the range of the errors."""
    found = {"Model": size, "Layout": ", ".join(sorted({run["layout"] for run in runs}))}
    for name, real, guess in (
        ("Step, s", "step_time_s", "predicted_step_time_s"),
        ("Memory, GiB", "peak_memory_gib", "predicted_memory_gib"),
    ):
        errors = sorted((run[guess] / run[real] - 1, run[guess], run[real]) for run in runs)
        error, predicted, measured = errors[len(errors) // 2]
        found[f"{name}: predicted, run"] = (
            f"{predicted:.2f}, {measured:.2f} "
            f"({error:+.0%}; {errors[0][0]:+.0%} to {errors[-1][0]:+.0%})"
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "data/text/shakespeare.txt")
    parser.add_argument("--layout", default="auto", help="for the runs on two ranks")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, runs = parser.parse_args(), defaultdict(list)
    for _, size, devices in product(range(arguments.rounds), SIZES, (1, 2)):
        layout = arguments.layout if devices > 1 else "auto"
        flags = [f"--data={arguments.data}", f"--layout={layout}"]
        with tempfile.TemporaryDirectory() as scratch:
            runs[size, devices].append(probe_and_train(Path(scratch), size, devices, flags))
    print_table([row(size, each) for (size, _), each in runs.items()])


if __name__ == "__main__":
    main()
