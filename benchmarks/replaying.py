"""Trace a run on two test hosts, predict it at other link rates, and then run it at those.

This needs root and iproute2. Usage:

    python -m benchmarks.replaying [--layout fsdp=2]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import SHARED, print_table, write_small_model
from benchmarks.hosts import two_hosts
from paceline import api

TRACED_MBIT, OTHER_MBIT = 200, (100, 400)


def trace(model: Path, data: Path, layout: str, mbit: int) -> Path:
    """The folder of the traces of three steps."""
    out = Path(tempfile.mkdtemp(dir=model))
    flags = ["-m", "paceline", "train", f"--model={model}", f"--data={data}", f"--out={out}"]
    flags += ["--from-scratch", "--precision=fp32", "--seq-len=128", "--batch-size=16"]
    flags += ["--steps=5", "--profile=3-5", "--save-every=0", f"--layout={layout}"]
    with two_hosts() as hosts:
        hosts.limit_rate(f"{mbit}mbit")
        hosts.torchrun(1, [*flags, "--set=health.respond=false"], timeout_s=240)
    return out / "traces"


def replay(traces: Path, *speeds: float) -> dict[str, Any]:
    changes = [f"network={each}" for each in speeds]
    found: dict[str, Any] = api.diagnose(traces, what_if=changes).as_dict()["replay"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", default="fsdp=2")
    layout, data, rows = parser.parse_args().layout, SHARED / "data/text/shakespeare.txt", []
    with tempfile.TemporaryDirectory() as name:
        write_small_model(model := Path(name), data)
        traced = replay(
            trace(model, data, layout, TRACED_MBIT), *(x / TRACED_MBIT for x in OTHER_MBIT)
        )
        steps_us = {TRACED_MBIT: (traced["replayed_us"], traced["measured_us"])}
        for mbit, predicted in zip(OTHER_MBIT, traced["what_if"], strict=False):
            measured_us = replay(trace(model, data, layout, mbit))["measured_us"]
            steps_us[mbit] = (predicted["step_us"], measured_us)
    for mbit, (predicted_us, measured_us) in steps_us.items():
        row = {"Mbit/s": f"{mbit}{', as traced' * (mbit == TRACED_MBIT)}"}
        row |= {
            "Replayed, s": f"{predicted_us / 1e6:.3f}",
            "Measured, s": f"{measured_us / 1e6:.3f}",
        }
        rows.append(row | {"Off by": f"{predicted_us / measured_us - 1:+.1%}"})
    print_table(rows)


if __name__ == "__main__":
    main()
