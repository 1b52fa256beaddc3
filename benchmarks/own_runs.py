"""Predictions beside Paceline's own runs on this machine, each after its own `probe`.

Three sizes of model train from scratch on one rank and on two, in the layout that `auto` picks.

    python -m benchmarks.own_runs [--data TEXT.txt]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import MODEL, SHARED, print_table
from paceline.spec.run_folder import RunFolder
from paceline.spec.source import locate_model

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


def compare(scratch: Path, size: str, devices: int, flags: list[str]) -> dict[str, str]:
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
    row = {"Model": size, "Layout": RunFolder(out).plan()["layout"]}
    for name, real, guess in (
        ("Step, s", run["step_time_s"], run["predicted_step_time_s"]),
        ("Memory, GiB", run["peak_memory_gib"], run["predicted_memory_gib"]),
    ):
        row[f"{name}: predicted, run"] = f"{guess:.2f}, {real:.2f} ({guess / real - 1:+.0%})"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "data/text/shakespeare.txt")
    parser.add_argument("--layout", default="auto", help="for the runs on two ranks")
    arguments, rows = parser.parse_args(), []
    for size in SIZES:
        for devices, layout in ((1, "auto"), (2, arguments.layout)):
            flags = [f"--data={arguments.data}", f"--layout={layout}"]
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(compare(Path(scratch), size, devices, flags))
    print_table(rows)


if __name__ == "__main__":
    main()
