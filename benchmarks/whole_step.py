"""A whole step with its update beside transformers, on 2 rows of 4,096 random tokens.

transformers runs as its Trainer does with `bf16=True`: fp32 weights under autocast, clipping and
fused AdamW. Only the row that says so keeps everything in bf16, which loses small updates. Usage:

    python -m benchmarks.whole_step [--small]
"""

import argparse
import gc
import importlib.util
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import made_up
from benchmarks.harness import SMALL_CONFIG, print_table
from benchmarks.timing import wall_seconds
from paceline.data.batches import Batch
from paceline.runtime.backend import backend_of, local_device
from paceline.spec.settings import OptimizerSettings
from paceline.train.objectives import next_token
from paceline.train.optimizer import Optimizer
from paceline.train.step import train_step

Step = Callable[[], object]

_FP8 = {"training.precision": "fp8"}
OURS: dict[str, dict[str, Any]] = {
    "": {},
    ", selective": {"training.recompute": "selective"},
    ", full": {"training.recompute": "full"},
    ", compiled": {"training.compile": True},
    ", fp8": _FP8,
    ", fp8 by row": _FP8 | {"training.fp8_scaling": "row"},
    ", offloaded": {"training.offload_optimizer": True},
    ", LoRA": {"lora.rank": 16},
    ", LoRA on 4 bits": {"lora.rank": 16, "lora.base_bits": 4},
}


def paceline_step(config: dict[str, Any], batch: Batch, values: dict[str, Any]) -> Step:
    length = batch.micro_batches[0].lengths[0]
    values = {"training.precision": "bf16"} | values
    model = made_up.paceline_model(config, values, local_device(), length)
    optimizer = Optimizer(
        model.trained, OptimizerSettings(), "training.offload_optimizer" in values
    )
    return lambda: train_step(model, optimizer, batch, next_token(batch), 1e-5)


def transformers_step(config: dict[str, Any], batch: Batch, way: str) -> Step:
    device, (packed,) = local_device(), batch.micro_batches
    model = made_up.transformers_model(
        config, torch.bfloat16 if "bf16" in way else torch.float32, device
    )
    if "compiled" in way:
        for block in model.model.layers:
            block.compile()
        model.loss_function = torch.compile(model.loss_function)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    tokens = torch.from_numpy(packed.tokens).view(len(packed.lengths), -1).to(device)

    def step() -> float:
        with torch.autocast(device.type, torch.bfloat16, enabled="bf16" not in way):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def measure(make: Callable[[], Step]) -> tuple[float, int] | None:
    """The median step in seconds and the peak in bytes, or None if memory runs out."""
    device = local_device()
    torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        step = make()
        seconds = statistics.median([wall_seconds(step, device) for _ in range(7)][2:])
    except torch.OutOfMemoryError:
        return None
    return (
        seconds,
        torch.cuda.max_memory_allocated()
        if device.type == "cuda"
        else backend_of(device).peak_memory_bytes(),
    )


def main(is_small: bool) -> None:
    device = local_device()
    configs = {
        "Llama 3.2 1B": made_up.config_of("llama3-1b"),
        "6 layers of Llama 3 8B": made_up.config_of("llama3-8b", num_hidden_layers=6),
    }
    configs = {"A tiny model": SMALL_CONFIG | {"num_hidden_layers": 1}} if is_small else configs
    makers: dict[str, Callable[..., Step]] = {
        f"Paceline{name}": partial(paceline_step, values=values)
        for name, values in OURS.items()
        if "fp8" not in name or backend_of(device).capabilities.float8_types
    }
    for way in ("", ", all in bf16", ", compiled"):
        makers[f"transformers{way}"] = partial(transformers_step, way=way)
    has_liger = device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None
    if has_liger:  # last, since its patches stay
        makers["transformers with Liger"] = _liger_step

    results: dict[str, dict[str, Any]] = {}
    for name, make in makers.items():
        for model, config in configs.items() if not (is_small and "compiled" in name) else ():
            batch = made_up.random_batch(config["vocab_size"], 2, 8 if is_small else 4096)
            results.setdefault(name, {})[model] = measure(partial(make, config, batch))
    rows = [
        {"Step: ms (speed against transformers), GiB": name}
        | {model: _shown(each, results["transformers"][model]) for model, each in found.items()}
        for name, found in results.items()
    ]
    print_table(rows, "transformers", *["liger-kernel"] * has_liger)


def _liger_step(config: dict[str, Any], batch: Batch) -> Step:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return transformers_step(config, batch, "")


def _shown(result: tuple[float, int] | None, peer: tuple[float, int] | None) -> str:
    if result is None:
        return "out of memory"
    lead = f" ({peer[0] / result[0]:.2f}x)" if peer else ""
    return f"{result[0] * 1e3:,.0f}{lead}, {result[1] / 2**30:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="only try the script")
    main(parser.parse_args().small)
