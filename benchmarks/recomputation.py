"""What each recomputation frees of the blocks' activations, and what it adds to both passes.

The ways take turns on one model, SmolLM2-135M's shape in fp32 on 4 rows of 256 tokens. Usage:

    python -m benchmarks.recomputation [--rounds N]
"""

import argparse
import statistics
from functools import partial

import torch

from benchmarks import synthetic
from benchmarks.harness import MODEL, print_table
from benchmarks.timing import allocations, wall_seconds
from paceline.kernels.gradients import GradientSink
from paceline.model.decoder import Decoder
from paceline.model.forward_batch import MatmulOptions
from paceline.model.tuning import Tuning
from paceline.parallel.loss import CrossEntropy
from paceline.runtime.cpu import tune_memory
from paceline.spec.model.source import fetch_config

ROWS, LENGTH, CPU = 4, 256, torch.device("cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, config = parser.parse_args().rounds, fetch_config(MODEL)
    tune_memory()
    examples = synthetic.random_rows(config["vocab_size"], ROWS, LENGTH)
    batch = synthetic.as_batch(examples)

    def planned(recompute: str) -> synthetic.Planned:
        values = {"training.precision": "fp32", "training.recompute": recompute}
        return synthetic.planned(config, values, [examples])

    model = synthetic.paceline_model(planned("none"), CPU).model
    (decoder,) = model.stages
    assert isinstance(decoder, Decoder)
    hidden = torch.zeros(ROWS * LENGTH, config["hidden_size"], requires_grad=True)
    inputs = decoder.prepare(batch.micro_batches[0], MatmulOptions(GradientSink()), None, False)

    def through_blocks(results: list[torch.Tensor]) -> None:
        x, residual = hidden, None
        for block in decoder.blocks:
            x, residual = block(x, residual, inputs)
        results.append(x)

    kept: dict[str, int] = {}
    seconds: dict[str, list[float]] = {name: [] for name in ("none", "selective", "full")}
    for name in [*seconds] * (rounds + 1):
        decoder.tune(Tuning.of(*planned(name)))
        if name not in kept:
            held: list[torch.Tensor] = []
            kept[name] = sum(allocations(partial(through_blocks, held)))
            held.clear()
        both_passes = partial(model.forward_backward, batch, CrossEntropy(batch))
        seconds[name].append(wall_seconds(both_passes, CPU))
    rows = []
    for name, times in seconds.items():
        ratios = [a / b - 1 for a, b in zip(times[1:], seconds["none"][1:], strict=True)]
        rows.append(
            {
                "Recomputation": name,
                "Activations, MiB": f"{kept[name] / 2**20:,.0f}",
                "Freed": f"{1 - kept[name] / kept['none']:.1%}",
                "Both passes, s": f"{statistics.median(times[1:]):.2f}",
                "More time": f"{statistics.median(ratios):.1%}",
                "From, to": f"{min(ratios):.1%}, {max(ratios):.1%}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
