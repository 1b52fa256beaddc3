"""Run each contender in a fresh process, and print the results as one table."""

import json
import multiprocessing
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

SHARED = Path(os.environ.get("PACELINE_SHARED", Path(__file__).parents[2] / "shared"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_CONFIG = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "eos_token_id": 0,
}


def write_small_model(folder: Path, data: Path) -> None:
    """The config of a model of 4M parameters, and a tokenizer that is made for the data."""
    import tokenizers

    tokenizer, size = tokenizers.ByteLevelBPETokenizer(), SMALL_CONFIG["vocab_size"]
    tokenizer.train([str(data)], size, show_progress=False, special_tokens=["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(SMALL_CONFIG))


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call in a new interpreter, which has its own peak memory and inherits no tuning."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_rss_gib() -> float:
    """Linux's `ru_maxrss` would start from that of the parent."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**20


def print_table(rows: Sequence[Mapping[str, object]], *packages: str) -> None:
    import torch

    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    machine = f"{os.cpu_count()} cores of {name} ({torch.backends.cpu.get_cpu_capability()})"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", *packages))
    print(f"\n{torch.cuda.get_device_name() if torch.cuda.is_available() else machine}, {versions}")
    print_rows(rows)


def print_rows(rows: Sequence[Mapping[str, object]]) -> None:
    print()
    for cells in (rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
