"""The held-out loss after 200 steps in each lossy way, beside the exact run's.

A model of 4M parameters learns Shakespeare from scratch. Adapters on the exact run's result then
learn word problems, which are new to it. Usage:

    python -m benchmarks.lossy
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import SHARED, print_table, write_small_model
from paceline import api
from paceline.spec.run.folder import RunFolder

COMMON = {
    "training.steps": 200,
    "training.precision": "fp32",
    "data.seq_len": 128,
    "data.holdout": 0.02,
    "checkpoint.every": 0,
}
_BF16 = {"training.precision": "bf16"}
_STATE = [f"optimizer.{each}_dtype" for each in ("moments", "gradients", "weights")]
FROM_SCRATCH: dict[str, dict[str, Any]] = {
    "Exact": {},
    "fp8 by tensor": {"training.precision": "fp8"},
    "fp8 by row": {"training.precision": "fp8", "training.fp8_scaling": "row"},
    "bf16": _BF16,
    "bf16 moments": _BF16 | dict.fromkeys(_STATE[:1], "bf16"),
    "bf16 moments and gradients": _BF16 | dict.fromkeys(_STATE[:2], "bf16"),
    "bf16 moments, gradients and weights": _BF16 | dict.fromkeys(_STATE, "bf16"),
}
ADAPTED: dict[str, dict[str, Any]] = {
    "LoRA": {},
    "LoRA on 8 bits": {"lora.base_bits": 8},
    "LoRA on 4 bits": {"lora.base_bits": 4},
}


def compare(
    ways: dict[str, dict[str, Any]], shared: dict[str, Any], folder: Path
) -> list[dict[str, str]]:
    """The first way is the exact one."""
    rows, losses = [], []
    for name, values in ways.items():
        api.train(
            api.load_settings(None, COMMON | shared | values | {"output.dir": str(folder / name)})
        )
        run = RunFolder(folder / name)
        first, last = (each["loss"] for each in run.events("evaluated"))
        losses.append(last)
        underflow = max(step.get("fp8_underflow", 0) for step in run.metrics())
        rows.append(
            {
                "Run": name,
                "Held-out loss at the start": f"{first:.4f}",
                "After 200 steps": f"{last:.4f}",
                "Against the exact run": f"{last / losses[0] - 1:+.2%}",
                "Most underflow": f"{underflow:.2%}" if underflow else "",
            }
        )
    return rows


def main() -> None:
    plays, problems = (
        SHARED / "data/text" / name for name in ("shakespeare.txt", "gsm8k_train.jsonl")
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_small_model(folder, plays)
        texts = ("\n".join(json.loads(line).values()) for line in problems.read_text().splitlines())
        (prose := folder / "problems.txt").write_text("\n\n".join(texts))
        scratch = {
            "model.name": name,
            "model.from_scratch": True,
            "data.train": str(plays),
            "optimizer.lr": 1e-3,
        }
        adapting = {"model.name": str(folder / "Exact"), "lora.rank": 16, "data.train": str(prose)}
        print_table(compare(FROM_SCRATCH, scratch, folder) + compare(ADAPTED, adapting, folder))


if __name__ == "__main__":
    main()
