"""Saving 1 GiB on two ranks, beside torch.distributed.checkpoint's `save` and `async_save`.

A model under FSDP2 trains with AdamW in a plain loop, and its weights and moments are saved. The
contenders take turns, and each figure is the median over the rounds of the slower rank's time.

    python -m benchmarks.checkpoints [--rounds 7] [--dir FOLDER]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from benchmarks.harness import print_table
from paceline import api

WIDTH, LAYERS, ROWS = 1024, 86, 64  # 90M weights, and two moments of each
STEPS_AFTER_A_SAVE = 4


class Loop:
    def __init__(self) -> None:
        layers = [
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS)
        ]
        self.model, mesh = nn.Sequential(*layers), dist.init_device_mesh("cpu", (2,))
        for module in (*layers, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def step(self) -> None:
        self.model(torch.randn(ROWS, WIDTH)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        return dict(
            zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True)
        )


class Theirs:
    """The fastest settings that were found: a cached plan, and for `async_save` its own group."""

    def __init__(self, loop: Loop, folder: Path, is_async: bool) -> None:
        self._loop, self._folder, self._is_async = loop, folder, is_async
        self._group = dist.new_group(backend="gloo")
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=not is_async)
        self._writer = dcp.FileSystemWriter(folder, cache_staged_state_dict=is_async)

    def save(self, number: int) -> Callable[[], float]:
        """Gives a function that waits for the end, and gives the stall."""
        start, self._last = time.perf_counter(), self._folder / str(number)
        options: dict[str, Any] = {"checkpoint_id": self._last, "storage_writer": self._writer}
        options |= {"planner": self._planner, "process_group": self._group}
        pending = (dcp.async_save if self._is_async else dcp.save)(self._loop.state(), **options)
        stall = time.perf_counter() - start

        def finish() -> float:
            if isinstance(pending, Future):
                pending.result()
            return stall

        return finish

    def load(self) -> None:
        dcp.load(state := self._loop.state(), checkpoint_id=self._last)
        loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self._loop.model, self._loop.optimizer, **loaded)

    def tidy(self) -> None:
        if dist.get_rank() == 0:
            for folder in self._folder.iterdir():
                shutil.rmtree(folder)


class Ours:
    def __init__(self, loop: Loop, folder: Path) -> None:
        self._checkpoints = api.Checkpointer(folder, loop.model, loop.optimizer, keep=1)
        self.load = self._checkpoints.load

    def save(self, number: int) -> Callable[[], float]:
        pending = self._checkpoints.save(number)
        return lambda: pending.result().stall_s

    def tidy(self) -> None:
        """It removes the checkpoint before as part of each save, which is in its times."""


def timed(*actions: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    for action in actions:
        action()
    dist.barrier()
    return time.perf_counter() - start


def slowest(seconds: float) -> float:
    dist.all_reduce(value := torch.tensor(seconds), dist.ReduceOp.MAX)
    return value.item()


def one_round(loop: Loop, saver: Theirs | Ours, number: int) -> dict[str, float]:
    steps, stalls = [loop.step] * STEPS_AFTER_A_SAVE, []

    def train_while_saving() -> None:
        finish = saver.save(2 * number + 1)
        for step in steps:
            step()
        stalls.append(finish())

    before = timed(*steps)
    beside = timed(train_while_saving)
    alone = (before + timed(*steps)) / 2
    figures = {"Stall": slowest(stalls[0]), "Cost to the run": beside - alone}
    figures["Save"] = timed(lambda: saver.save(2 * number + 2)())
    figures["Load"] = timed(saver.load)
    timed(saver.tidy)
    return figures | {"A step": alone / len(steps)}


def work(folder: Path, rounds: int) -> None:
    dist.init_process_group("gloo")
    (loop := Loop()).step()
    savers: dict[str, Theirs | Ours] = {
        "Paceline": Ours(loop, folder / "ours"),
        "`async_save`": Theirs(loop, folder / "async", is_async=True),
        "`save`": Theirs(loop, folder / "sync", is_async=False),
    }
    results: dict[str, list[dict[str, float]]] = defaultdict(list)
    for number in range(rounds + 1):
        for name, saver in savers.items():
            results[name].append(one_round(loop, saver, number))
    if dist.get_rank() == 0:
        rows = [
            {"Seconds": name, "First stall": f"{first['Stall']:.3f}"}
            | {key: f"{statistics.median(each[key] for each in later):.3f}" for key in first}
            for name, (first, *later) in results.items()
        ]
        print_table(rows)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dir", type=Path, help="on the disk to measure")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        return work(arguments.dir, arguments.rounds)
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", "-m", "benchmarks.checkpoints"]
        command += [f"--rounds={arguments.rounds}", f"--dir={folder}"]
        subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    return None


if __name__ == "__main__":
    main()
