"""Whole steps with their update on one GPU, beside transformers with Liger and beside the plan.

The weights and tokens are random. Paceline takes the planner's choices, as `paceline train` does.
transformers runs as its Trainer does with `bf16=True`: fp32 weights under autocast, clipping and
fused AdamW. Uneven rows are given to it both padded and packed, and the faster counts. Usage:

    python -m benchmarks.whole_step [WORKLOAD ...] [--set SECTION.KEY=VALUE ...] [--small]
"""

import argparse
import gc
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import synthetic
from benchmarks.harness import SMALL_CONFIG, print_rows, print_table
from paceline.data.loading.example import NO_TARGET, Example
from paceline.parallel.loss import CrossEntropy
from paceline.planner.catalogue.clusters import datasheet_flops
from paceline.runtime import garbage
from paceline.runtime.backend import backend_of, local_device
from paceline.spec.settings.run_file import parse_assignment

Step = Callable[[Sequence[Example]], object]

_RATE, _PLAN_ERROR, _IGNORED = 1e-5, 0.1, -100


class Workload(NamedTuple):
    model: str
    rows: int
    length: int
    """Of each row; or the mean, if they are chats."""
    are_chats: bool = False
    lora_rank: int = 0
    least_lead: float = 0
    least_mfu: float = 0
    least_tokens_per_s: float = 0


WORKLOADS = {
    "full": Workload("llama3-1b", 4, 4096, least_lead=1.25, least_mfu=0.5),
    "lora": Workload("llama3-8b", 2, 4096, lora_rank=16, least_tokens_per_s=14_000),
    "chats": Workload("qwen3-0.6b", 8, 164, are_chats=True, least_lead=2),
}


class Speed(NamedTuple):
    step_s: float
    reserved_gib: float


def steps_of(workload: Workload, vocabulary: int, count: int) -> list[list[Example]]:
    """A chat's length is lognormal, and the last two thirds of it are targets."""
    random = np.random.default_rng(0)

    def row() -> Example:
        share = random.lognormal(-0.18, 0.6) if workload.are_chats else 1
        tokens = random.integers(vocabulary, size=max(round(workload.length * share), 4))
        labels = np.append(tokens[1:], NO_TARGET)
        labels[: len(tokens) // 3 * workload.are_chats] = NO_TARGET
        return Example(tokens, labels, [len(tokens)])

    return [[row() for _ in range(workload.rows)] for _ in range(count)]


def paceline_step(job: synthetic.Planned) -> Step:
    module = synthetic.paceline_model(job, local_device(), trains=True)
    module.lr = _RATE

    def step(examples: Sequence[Example]) -> object:
        return module.update(batch := module.batch(examples), CrossEntropy(batch))

    return step


def transformers_step(config: dict[str, Any], workload: Workload, packs: bool) -> Step:
    device = local_device()
    model = synthetic.transformers_model(
        config, torch.bfloat16 if workload.lora_rank else torch.float32, device
    ).train()
    if device.type == "cuda":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    if rank := workload.lora_rank:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = get_peft_model(model, lora)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, _RATE, fused=True)

    def laid_out(rows: list[Any], padding: int) -> torch.Tensor:
        tensors = [torch.from_numpy(each) for each in ([np.concatenate(rows)] if packs else rows)]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, padding).to(device)

    def step(examples: Sequence[Example]) -> float:
        """Padding follows a row's tokens, so causal attention needs no mask."""
        inputs = {
            "input_ids": laid_out([each.tokens for each in examples], 0),
            "labels": laid_out([np.roll(each.labels, 1) for each in examples], NO_TARGET),
        }
        inputs["labels"].masked_fill_(inputs["labels"] == NO_TARGET, _IGNORED)
        if packs:
            inputs["position_ids"] = laid_out([np.arange(len(x.tokens)) for x in examples], 0)
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def measure(make: Callable[[], Step], steps: list[list[Example]]) -> Speed | None:
    """Over the steps, after they have all been taken twice. None if memory runs out."""
    backend = backend_of(local_device())
    gc.collect()
    backend.empty_cache()
    if backend.kind == "gpu":
        torch.accelerator.reset_peak_memory_stats()
    try:
        step = make()
        with garbage.on_schedule():
            for _ in range(3):
                start = time.perf_counter()
                for number, examples in enumerate(steps, 1):
                    step(examples)
                    garbage.collect(number)
                backend.synchronize()
    except torch.OutOfMemoryError:
        return None
    return Speed((time.perf_counter() - start) / len(steps), backend.peak_memory_bytes() / 2**30)


def compare(workload: Workload, values: dict[str, Any], is_small: bool) -> bool:
    """Print the speeds and the targets, and say whether all of those are met."""
    config = synthetic.config_of(workload.model)
    if is_small:
        config = SMALL_CONFIG | {"num_hidden_layers": 1}
        workload = workload._replace(model="A tiny model", length=16)
    steps = steps_of(
        workload, config["vocab_size"], 20 if workload.are_chats and not is_small else 3
    )
    values = {"training.precision": "bf16", "lora.rank": workload.lora_rank} | values
    job = synthetic.planned(config, values, steps)
    has_liger = backend_of(local_device()).kind == "gpu" and importlib.util.find_spec(
        "liger_kernel"
    )
    makers: dict[str, Callable[[], Step]] = {"Paceline": partial(paceline_step, job)}
    for way in ("padded", "packed")[: 1 + workload.are_chats] if has_liger or is_small else ():
        name = f"transformers{' with Liger' * bool(has_liger)}, {way}"
        makers[name] = partial(transformers_step, config, workload, way == "packed")
    speeds = {name: measure(make, steps) for name, make in makers.items()}
    speeds["Paceline's plan"] = Speed(
        job.run.prediction.step_time_s, job.run.prediction.peak_memory_gib
    )

    tokens = job.run.costs.workload.examples.tokens
    title = f"{workload.model}, {workload.rows} x {workload.length:,}"
    rows = [{title: name, **_shown(each, tokens)} for name, each in speeds.items()]
    print_table(rows, "transformers", *["liger-kernel"] * bool(has_liger))
    if (ours := speeds["Paceline"]) is None:
        return False
    peers = [x.step_s for name, x in speeds.items() if x and name.startswith("transformers")]
    targets = list(_targets(workload, job, ours, min(peers, default=np.nan)))
    print_rows([{"Target": x, "Found": y, "Met": "yes" if met else "NO"} for x, y, met in targets])
    return all(is_met for *_, is_met in targets)


def _targets(
    workload: Workload, job: synthetic.Planned, ours: Speed, peer_s: float
) -> Iterator[tuple[str, str, bool]]:
    """Each in words, with what was found, and whether that meets it."""
    counted, peak = job.run.costs.workload, datasheet_flops(backend_of(local_device()).name, "bf16")
    lead, rate = peer_s / ours.step_s, counted.examples.tokens / ours.step_s
    mfu = counted.flops / ours.step_s / (peak or np.nan)
    if least := workload.least_lead:
        yield f"{least}x transformers with Liger", f"{lead:.2f}x", lead >= least
    if least := workload.least_mfu:
        yield f"{least:.0%} MFU", f"{mfu:.1%}", mfu >= least
    if least := workload.least_tokens_per_s:
        yield f"{least:,} tokens/s", f"{rate:,.0f}", rate >= least
    planned = {"time": job.run.prediction.step_time_s, "memory": job.run.prediction.peak_memory_gib}
    for (name, predicted), actual in zip(planned.items(), ours, strict=True):
        error = predicted / actual - 1
        yield f"The plan's {name} within 10%", f"{error:+.1%}", abs(error) <= _PLAN_ERROR


def _shown(speed: Speed | None, tokens: float) -> dict[str, str]:
    if speed is None:
        return {"Step, ms": "out of memory", "Tokens/s": "", "GiB": ""}
    rate, memory = f"{tokens / speed.step_s:,.0f}", f"{speed.reserved_gib:.1f}"
    return {"Step, ms": f"{speed.step_s * 1e3:,.1f}", "Tokens/s": rate, "GiB": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--set", action="append", default=[], help="a setting of Paceline's")
    parser.add_argument("--small", action="store_true", help="only try the script")
    arguments = parser.parse_args()
    values = dict(map(parse_assignment, arguments.set))
    met = [compare(WORKLOADS[x], values, arguments.small) for x in arguments.workloads or WORKLOADS]
    sys.exit(not (all(met) or arguments.small))


if __name__ == "__main__":
    main()
