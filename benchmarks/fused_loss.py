"""The fused loss beside PyTorch's `linear_cross_entropy` and the plain loss, on a CPU in fp32.

The contenders take turns. Memory is the peak of both passes, with the gradients. Usage:

    python -m benchmarks.fused_loss [--shape TOKENS HIDDEN VOCABULARY]
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import print_table
from benchmarks.timing import extra_bytes, wall_seconds
from paceline.api import kernels
from paceline.runtime.cpu import tune_memory

_ROUNDS, CPU = 5, torch.device("cpu")


def plain(hidden: Tensor, weight: Tensor, targets: Tensor, reduction: str) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), targets, reduction=reduction)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[2048, 576, 49152])
    tokens, width, vocabulary = parser.parse_args().shape
    tune_memory()  # for all of them
    layer = [torch.randn(rows, width).mul_(0.2).requires_grad_() for rows in (tokens, vocabulary)]
    targets, weights = torch.randint(vocabulary, (tokens,)), torch.randn(tokens)

    def both_passes(loss: Callable[..., Tensor], reduction: str) -> None:
        result = loss(*layer, targets, reduction=reduction)
        torch.autograd.grad(result, layer, weights if result.ndim else None)

    chunked = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    losses: dict[str, Callable[..., Tensor]] = {
        "Paceline": kernels.linear_cross_entropy,
        "Plain": plain,
        "`F.linear_cross_entropy`": chunked,
    }
    rows = {name: {"Loss": name} for name in losses}
    for label, reduction in (("The mean", "mean"), ("Weights that come later", "none")):
        calls = {name: partial(both_passes, loss, reduction) for name, loss in losses.items()}
        sizes = {name: extra_bytes(call, CPU) for name, call in calls.items()}
        rounds = [
            {name: wall_seconds(call, CPU) for name, call in calls.items()} for _ in range(_ROUNDS)
        ]
        for name, row in rows.items():
            seconds = statistics.median(each[name] for each in rounds)
            row[f"{label}: s, MiB"] = f"{seconds:.2f}, {sizes[name] / 2**20:,.0f}"
    print_table(list(rows.values()))


if __name__ == "__main__":
    main()
