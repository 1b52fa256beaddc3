"""The parts of `gpu_check` that run each of Paceline's commands as a user would.

Small models with random weights learn the paragraphs of the manual, as chats.
"""

import json
import re
import socket
import threading
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import synthetic
from benchmarks.harness import SMALL_CONFIG, write_small_model
from benchmarks.processes import ROOT, Failed, run, started
from paceline.runtime.backend import HOST
from paceline.spec.run.folder import RunFolder

_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_CONFIGS = {
    "dense": {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 64},
    "experts": {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4},
}
_NARROW = [f"--set=optimizer.{each}_dtype=bf16" for each in ("moments", "gradients", "weights")]
_TILED = ["--set=training.mlp_tile_tokens=128", "--set=training.offload_activations=true"]
_LEARNING = {
    "LoRA": ("dense", "--lora-rank=8"),
    "QLoRA": ("dense", "--lora-rank=8", "--set=lora.base_bits=4"),
    "FP8": ("dense", "--precision=fp8"),
    "Experts": ("experts",),
    "Experts in FP8": ("experts", "--precision=fp8"),
    "16-bit state": ("dense", "--precision=bf16", *_NARROW),
    "Long rows": ("dense", "--recompute=full", "--set=training.offload_optimizer=true", *_TILED),
}
_LAYOUTS = {"fsdp=2": "dense", "dp=2": "dense", "tp=2": "dense", "pp=2": "dense"}
_LAYOUTS |= {"fsdp=2,ep=2": "experts"}
_TOLERANCE = 0.02  # of a loss in bf16, after some updates


class Commands:
    def __init__(self, folder: Path, steps: int) -> None:
        self._folder, self._steps = folder, steps
        self._plain: dict[str, list[float]] = {}
        self._locks = {name: threading.Lock() for name in _CONFIGS}
        text = "\n\n".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
        (manual := folder / "manual.txt").write_text(text)
        for name, changes in _CONFIGS.items():
            (model := folder / name).mkdir()
            write_small_model(model, manual)
            (model / "chat_template.jinja").write_text(_TEMPLATE)
            (model / "tokenizer_config.json").write_text('{"eos_token": "<eos>"}')
            torch.manual_seed(0)
            config = SMALL_CONFIG | changes | {"num_hidden_layers": 2}
            synthetic.transformers_model(config, torch.float32, HOST).save_pretrained(model)
        parts = [(x[:40], x[40:]) for x in text.split("\n\n") if 100 < len(x) < 300]
        rows = {
            "chats": [{"prompt": start, "completion": rest} for start, rest in parts],
            "pairs": [{"prompt": a, "chosen": b, "rejected": b.upper()} for a, b in parts],
            "prompts": [{"prompt": start} for start, _ in parts],
        }
        for name, each in rows.items():
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in each))

    def train(self, deadline: float) -> str:
        return _fall(self._plain_losses("dense", deadline))

    def learns(
        self, name: str, model: str, *flags: str, deadline: float, data: str = "chats"
    ) -> str:
        run(self._line(name, model, *flags, data=data), deadline)
        return _fall(self._losses(name))

    def eager(self, deadline: float) -> str:
        """The plain run is captured, on a GPU."""
        run(self._line("eager", "dense", "--set=training.cuda_graphs=false"), deadline)
        return self._compared("eager", "dense", deadline)

    def rl(self, deadline: float) -> str:
        flags = ["--reward=regex:the", "--set=rl.max_tokens=16", "--steps=2", "--batch-size=2"]
        run(self._line("rl", "dense", *flags, data="prompts", command="rl"), deadline)
        steps = RunFolder(self._folder / "runs/rl").metrics()
        gap = max(each["log_prob_gap"] for each in steps if "log_prob_gap" in each)
        if not gap < 0.05:
            raise Failed(f"The sampler's log-probabilities are {gap} from the trainer's.")
        return f"the sampler's log-probabilities are within {gap:.1e} of the trainer's"

    def kill_and_resume(self, deadline: float) -> str:
        line = self._line("killed", "dense", "--save-every=1")
        folder = RunFolder(self._folder / "runs/killed")
        with started(line, deadline) as process:
            process.wait_for(lambda: folder.events("checkpoint_saved"))
        run(line, deadline)
        if not any(each["step"] for each in folder.events("resumed")):
            raise Failed("It did not resume from a checkpoint.")
        return self._compared("killed", "dense", deadline)

    def serve(self, deadline: float) -> str:
        line = ["paceline", "serve", f"--model={self._folder / 'dense'}", "--port=0", "--name=m"]
        with started([*line, "--cache-gib=0.1"], deadline) as server:
            url = server.wait_for(lambda: re.search(r"http\S+/v1", server.output))[0]
            asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
            request = urllib.request.Request(f"{url}/chat/completions", json.dumps(asked).encode())
            request.add_header("Content-Type", "application/json")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(request, timeout=60) as reply:
                count = json.load(reply)["usage"]["completion_tokens"]
        if not count:
            raise Failed("The reply has no tokens.")
        return f"it replied with {count} tokens"

    def two_ranks(self, layout: str, deadline: float) -> str:
        """NCCL refuses two ranks on one card of one host, so each claims a host of its own."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NCCL_IB_DISABLE": "1"}
        shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        line = self._line(
            layout, _LAYOUTS[layout], f"--layout={layout}", "--set=health.respond=false"
        )
        with ExitStack() as stack:
            places = [shared | {"RANK": rank, "NCCL_HOSTID": f"host{rank}"} for rank in "01"]
            for process in [stack.enter_context(started(line, deadline, x)) for x in places]:
                process.finish()
        return self._compared(layout, _LAYOUTS[layout], deadline)

    def _line(
        self, name: str, model: str, *flags: str, data: str = "chats", command: str = "train"
    ) -> list[str]:
        folder = self._folder
        paths = [f"--model={folder / model}", f"--data={folder / data}.jsonl"]
        paths += [f"--out={folder / 'runs' / name}", f"--set=data.cache_dir={folder / 'cache'}"]
        return ["paceline", command, *paths, f"--steps={self._steps}", "--lr=2e-3", *flags]

    def _losses(self, name: str) -> list[float]:
        return [each["loss"] for each in RunFolder(self._folder / "runs" / name).metrics()]

    def _plain_losses(self, model: str, deadline: float) -> list[float]:
        """Of the run with no other flag, which is made once."""
        with self._locks[model]:
            if model not in self._plain:
                run(self._line(model, model), deadline)
                self._plain[model] = self._losses(model)
        return self._plain[model]

    def _compared(self, name: str, model: str, deadline: float) -> str:
        actual, expected = self._losses(name), self._plain_losses(model, deadline)
        gap = np.abs(np.divide(actual, expected) - 1).max()
        if not gap < _TOLERANCE:
            raise Failed(f"The losses are {actual}, and the plain run's {expected}.")
        return f"its losses are within {gap:.1e} of the plain run's"


def checks(folder: Path, is_small: bool) -> dict[str, Callable[[float], str]]:
    """By their names, the most important first. If `is_small`, one of each kind."""
    commands, most = Commands(folder, 6 if is_small else 40), 1 if is_small else None

    def learns(name: str, *line: str, data: str = "chats") -> Callable[[float], str]:
        return lambda deadline: commands.learns(name, *line, deadline=deadline, data=data)

    return {
        "train": commands.train,
        **({} if is_small else {"train without graphs": commands.eager}),
        **{name: learns(name, *line) for name, line in [*_LEARNING.items()][:most]},
        "DPO": learns("DPO", "dense", "--objective=dpo", "--lr=1e-4", data="pairs"),
        "rl": commands.rl,
        "A kill and a resume": commands.kill_and_resume,
        "serve": commands.serve,
        **{f"Two ranks, {x}": partial(commands.two_ranks, x) for x in [*_LAYOUTS][:most]},
    }


def _fall(losses: list[float]) -> str:
    if not losses[-1] < losses[0]:
        raise Failed(f"It did not learn. The losses: {losses}")
    return f"the loss fell from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps"
