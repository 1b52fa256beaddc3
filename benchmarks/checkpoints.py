"""Saving 1 GiB on two ranks, beside torch.distributed.checkpoint's `save` and `async_save`.

A model under FSDP2 trains with AdamW in a plain loop, and its weights and moments are saved. The
contenders take turns, and each figure is the median over the rounds of the slower rank's time.

    python -m benchmarks.checkpoints [--rounds 5] [--dir FOLDER]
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
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from benchmarks.harness import print_table
from paceline import api

WIDTH, LAYERS, ROWS = 1024, 86, 64  # 90M weights, and two moments of each
STEPS_AFTER_A_SAVE = 2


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
    """`staged` is `async_save` with a stager that copies in the background."""

    def __init__(self, loop: Loop, folder: Path, way: Literal["save", "async", "staged"]) -> None:
        self._loop, self._folder = loop, folder / way
        self._call: Callable[..., Any] = partial(dcp.async_save, process_group=dist.new_group())
        if way == "save":
            self._call = partial(dcp.save, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))
        elif way == "staged":
            options = StagingOptions(
                False, False, use_async_staging=True, use_non_blocking_copy=False
            )
            self._call = partial(self._call, async_stager=DefaultStager(options))

    def save(self, number: int) -> Callable[[], float]:
        """Gives a function that waits for the end, and gives the stall."""
        start, self._last = time.perf_counter(), self._folder / str(number)
        pending = self._call(self._loop.state(), checkpoint_id=self._last)
        stalls = [time.perf_counter() - start]

        def wait_for_staging(*_: object) -> None:
            start = time.perf_counter()
            if staging := getattr(pending, "staging_completion", None):
                staging.result()
            stalls.append(time.perf_counter() - start)

        hook = self._loop.optimizer.register_step_pre_hook(wait_for_staging)

        def finish() -> float:
            if isinstance(upload := getattr(pending, "upload_completion", pending), Future):
                upload.result()
            hook.remove()
            return sum(stalls)

        return finish

    def load(self) -> None:
        dcp.load(state := self._loop.state(), checkpoint_id=self._last)
        loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self._loop.model, self._loop.optimizer, **loaded)


class Ours:
    def __init__(self, loop: Loop, folder: Path) -> None:
        self._checkpoints = api.Checkpointer(folder, loop.model, loop.optimizer, keep=1000)
        self.load = self._checkpoints.load

    def save(self, number: int) -> Callable[[], float]:
        pending = self._checkpoints.save(number)
        return lambda: pending.result().stall_s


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

    alone, beside = timed(*steps), timed(train_while_saving)
    figures = {"Stall": slowest(stalls[0]), "Cost to the run": beside - alone}
    figures["Save"] = timed(lambda: saver.save(2 * number + 2)())
    figures["Load"] = timed(saver.load)
    return figures | {"A step": alone / len(steps)}


def tidy(folder: Path) -> None:
    for checkpoint in folder.glob("*/*") if dist.get_rank() == 0 else ():
        shutil.rmtree(checkpoint)


def work(folder: Path, rounds: int) -> None:
    dist.init_process_group("gloo")
    (loop := Loop()).step()
    savers: dict[str, Theirs | Ours] = {
        "Paceline": Ours(loop, folder / "ours"),
        "`save`": Theirs(loop, folder, "save"),
        "`async_save`": Theirs(loop, folder, "async"),
        "`async_save`, staging in the background": Theirs(loop, folder, "staged"),
    }
    results: dict[str, list[dict[str, float]]] = defaultdict(list)
    for number in range(rounds + 1):
        for name, saver in savers.items():
            results[name].append(one_round(loop, saver, number))
            timed(partial(tidy, folder))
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
    parser.add_argument("--rounds", type=int, default=5)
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
