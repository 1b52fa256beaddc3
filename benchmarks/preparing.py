"""`paceline prepare` beside the bare tokenizer, and finding a step in a trillion tokens. Usage:

python -m benchmarks.preparing [rate scaling trillion waiting]
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import MODEL, SHARED, isolated, peak_rss_gib, print_table
from paceline import api
from paceline.data.loading.loader import DataLoader, load_data
from paceline.data.tokenization.changed_model import open_model
from paceline.data.tokenization.tokenizer import Tokenizer
from paceline.spec.run.folder import RunFolder

WEIGHTS = {"web": 0.62, "code": 0.2, "books": 0.1, "papers": 0.05, "maths": 0.03}


def documents() -> Iterator[str]:
    """Without end: passages of Shakespeare of 2,000 characters, and GSM8K's problems."""
    play = (SHARED / "data/text/shakespeare.txt").read_text()
    rows = map(json.loads, (SHARED / "data/text/gsm8k_train.jsonl").read_text().splitlines())
    passages = [play[start : start + 2000] for start in range(0, len(play), 2000)]
    return itertools.cycle([*passages, *("\n".join(row.values()) for row in rows)])


def write_corpus(path: Path, megabytes: int) -> Path:
    with path.open("w") as file:
        for text in documents():
            if file.write(json.dumps({"text": text}) + "\n") and file.tell() > megabytes * 1e6:
                return path
    raise AssertionError


def bare_s(path: Path) -> float:
    """The fastest call, on all cores, with the texts in memory and the ids thrown away."""
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    backend = Tokenizer(
        open_model(api.load_settings(None, {"model.name": MODEL}), weights=False)
    ).backend
    start = time.perf_counter()
    for first in range(0, len(texts), 2048):
        backend.encode_batch_fast(texts[first : first + 2048], add_special_tokens=False)
    return time.perf_counter() - start


def prepare(path: Path, out: Path) -> tuple[float, float]:
    """The whole command's seconds, and the most MB that all its processes held together."""
    command = [sys.executable, "-m", "paceline", "prepare", "--model", MODEL, "--data", str(path)]
    start, most = time.perf_counter(), 0
    with psutil.Popen([*command, "--out", out], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                most = max(most, sum(x.memory_info().rss for x in [process, *process.children()]))
                process.wait(0.2)
            except (psutil.NoSuchProcess, psutil.TimeoutExpired):
                continue
    assert (out / "manifest.json").exists()
    return time.perf_counter() - start, most / 1e6


def rate(folder: Path) -> None:
    path, rows = write_corpus(folder / "corpus.jsonl", 100), []
    for number in range(5):
        bare, (seconds, _) = isolated(bare_s, path), prepare(path, folder / str(number))
        rates = {"Bare, MB/s": f"{100 / bare:.2f}", "prepare, MB/s": f"{100 / seconds:.2f}"}
        rows.append(rates | {"Share": f"{bare / seconds:.0%}"})
    print_table(rows)


def scaling(folder: Path) -> None:
    rows = []
    for size in (100, 1000):
        seconds, memory = prepare(write_corpus(folder / "corpus.jsonl", size), folder / str(size))
        rows.append({"MB": size, "s": f"{seconds:.1f}", "Peak memory, MB": f"{memory:.0f}"})
    print_table(rows)


def locate(values: dict[str, Any]) -> dict[str, str]:
    start, settings = time.perf_counter(), api.load_settings(None, values)
    data = load_data(settings, open_model(settings, weights=False))
    data.sampler.indices(2)  # for which NumPy imports two more of its modules
    opening_s, times = time.perf_counter() - start, []
    for step in range(1, data.sampler.order.steps, data.sampler.order.steps // 1000):
        start = time.perf_counter()
        assert len(data.sampler.indices(step)) == 512
        times.append((time.perf_counter() - start) * 1e3)
    return {
        "Tokens": f"{data.datasets.train.tokens:.3g}",
        "Opening, s": f"{opening_s:.1f}",
        "A step, ms: median, most": f"{sorted(times)[len(times) // 2]:.1f}, {max(times):.1f}",
        "Peak memory, MB": f"{peak_rss_gib() * 2**30 / 1e6:.0f}",
    }


def trillion(folder: Path) -> None:
    """Real recipes, with manifests that list 8,000 shards which are not there."""
    values: dict[str, Any] = {"model.name": MODEL, "data.seq_len": 8192}
    small = api.load_settings(
        None, values | {"data.train": str(write_corpus(folder / "a.jsonl", 1))}
    )
    for name, weight in WEIGHTS.items():
        path = api.prepare(small, folder / name)[0].data_dir / "manifest.json"
        manifest = json.loads(path.read_text())
        shard = manifest["shards"][0] | {"tokens": 125_000_000, "targets": 124_000_000}
        path.write_text(
            json.dumps(manifest | {"shards": [shard] * round(8000 * weight), "digest": name})
        )
        values[f"data.mixture.{name}"] = {"data": str(path.parent), "weight": weight}
    print_table([isolated(locate, values | {"training.batch_size": 512, "training.tokens": "1T"})])


def waiting(folder: Path) -> None:
    """The fine-tuning benchmark's run."""
    values = {"model.name": MODEL, "data.train": str(SHARED / "data/text/chat_benchmark.jsonl")}
    values |= {"output.dir": str(folder), "checkpoint.every": "0", "training.precision": "fp32"}
    real, waits = DataLoader.step, []

    def step(data: DataLoader, number: int) -> Any:
        waits.append(number not in data._ahead or not data._ahead[number].done())
        return real(data, number)

    DataLoader.step = step  # type: ignore[method-assign, assignment]
    run = RunFolder(api.train(api.load_settings(None, values)).run_dir)
    data_ms = max(each["data_us"][0] for each in run.phases()[1:]) / 1e3
    row = {"Steps after the first that waited": f"{sum(waits[1:])} of {len(waits) - 1}"}
    print_table([row | {"Most time for partitioning and packing, ms": f"{data_ms:.1f}"}])


PARTS: dict[str, Callable[[Path], None]] = {
    x.__name__: x for x in (rate, scaling, trillion, waiting)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))
