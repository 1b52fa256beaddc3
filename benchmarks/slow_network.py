"""ZeRO++ beside exact sharding, on two test hosts of two ranks each. This needs root.

A small model trains from scratch in bf16. A long run on the open link gives the loss, and a short
one on the limited link gives the step time. The difference in their traffic gives a step's bytes.

    python -m benchmarks.slow_network [--data TEXT.txt]
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.harness import SHARED, print_table, write_small_model
from benchmarks.hosts import two_hosts
from paceline.spec.run.folder import RunFolder
from paceline.spec.run.result import result_of

LONG, SHORT = 200, 10
SWITCHES = ("quantize_weights=true", "secondary_shards=true", "gradient_bits=4")


@dataclass(frozen=True)
class Outcome:
    sent_bytes: int
    folder: RunFolder


def train(model: Path, data: Path, switches: tuple[str, ...], rate: str | None) -> Outcome:
    out = Path(tempfile.mkdtemp(dir=model))
    flags = ["-m", "paceline", "train", f"--model={model}", f"--data={data}", f"--out={out}"]
    flags += ["--from-scratch", "--precision=bf16", "--seq-len=128", "--batch-size=8", "--lr=1e-3"]
    flags += [f"--steps={SHORT if rate else LONG}", "--set=data.holdout=0.02", "--layout=fsdp=4"]
    with two_hosts() as hosts:
        if rate:
            hosts.limit_rate(rate)
        hosts.torchrun(
            2, [*flags, *(f"--set=parallel.{each}" for each in switches)], timeout_s=3600
        )
        return Outcome(sum(hosts.bytes_sent()) // 2, RunFolder(out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "data/text/shakespeare.txt")
    data, rows = parser.parse_args().data, []
    with tempfile.TemporaryDirectory() as name:
        write_small_model(Path(name), data)
        for label, switches in (("Exact", ()), ("ZeRO++", SWITCHES)):
            long, short = (train(Path(name), data, switches, rate) for rate in (None, "100mbit"))
            weights = load_file(long.folder.model_dir / "model.safetensors").values()
            model_bytes = 2 * sum(each.numel() for each in weights)
            sizes = (long.sent_bytes - short.sent_bytes) / (LONG - SHORT) / model_bytes
            seconds = statistics.median(step["step_time_s"] for step in short.folder.metrics()[1:])
            rows.append(
                {
                    "Sharding": label,
                    "16-bit model sizes a step, each way": f"{sizes:.3f}",
                    "Fewer bytes than 1.5": f"{1.5 / sizes:.2f}x",
                    "Step at 100 Mbit/s, s": f"{seconds:.2f}",
                    f"Held-out loss after {LONG} steps": f"{result_of(long.folder).eval_loss:.4f}",
                }
            )
    print_table(rows)
    print(f"\nThe model has {model_bytes // 2:,} parameters.")


if __name__ == "__main__":
    main()
