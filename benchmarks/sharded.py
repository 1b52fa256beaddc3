"""Sharded fine-tuning on two CPU ranks, beside DeepSpeed ZeRO-3 with transformers.

The same model, rows and targets, 8 rows a step, in fp32, for two epochs. The second is timed.

    python -m benchmarks.sharded [--data CHATS.jsonl]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import MODEL, SHARED, peak_rss_gib, print_table
from paceline.spec.run.folder import RunFolder

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
DEEPSPEED_SETTINGS = {"4 rows packed": 4, "one row at a time": 1}


def run_paceline(data: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [*TORCHRUN, "-m", "paceline", "train", f"--model={MODEL}", f"--data={data}"]
        subprocess.run(
            [*command, f"--out={out}", "--epochs=2", "--precision=fp32", "--layout=fsdp=2"],
            check=True,
        )
        steps = RunFolder(Path(out)).metrics()
    tokens, seconds = (
        sum(s[key] for s in steps[len(steps) // 2 :]) for key in ("tokens", "step_time_s")
    )
    return tokens / seconds, steps[-1]["peak_memory_gib"]


def run_deepspeed(data: Path, rows: int) -> tuple[float, float]:
    with tempfile.NamedTemporaryFile("r") as result:
        command = [*TORCHRUN, "-m", "benchmarks.sharded", f"--data={data}"]
        subprocess.run([*command, "--deepspeed-rank", str(rows), result.name], check=True)
        speeds, memories = zip(*map(json.loads, result), strict=True)
    return min(speeds), max(memories)


def deepspeed_rank(data: Path, rows: int, result: Path) -> None:
    import deepspeed
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    examples = []
    for chat in (json.loads(line)["messages"] for line in data.read_text().splitlines()):
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        asked = len(
            tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        )
        examples.append((torch.tensor(ids), torch.tensor([-100] * asked + ids[asked:])))

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    config = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": rows,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 3},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    engine, *_ = deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)
    mine = examples[int(os.environ["RANK"]) :: 2]
    for _ in range(2):
        start = time.perf_counter()
        for first in range(0, len(mine), rows):
            # Rows are packed, and transformers keeps them apart by their positions.
            ids, labels = zip(*mine[first : first + rows], strict=True)
            positions = torch.cat([torch.arange(len(each)) for each in ids])
            loss = engine(
                torch.cat(ids)[None], position_ids=positions[None], labels=torch.cat(labels)[None]
            ).loss
            engine.backward(loss)
            engine.step()
        speed = sum(len(ids) for ids, _ in examples) / (time.perf_counter() - start)
    with result.open("a") as file:
        print(json.dumps([speed, peak_rss_gib()]), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "data/text/chat_benchmark.jsonl")
    parser.add_argument("--deepspeed-rank", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    os.environ["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 2) // 2, 1))
    if arguments.deepspeed_rank:
        rows, result = arguments.deepspeed_rank
        deepspeed_rank(arguments.data, int(rows), Path(result))
        return
    results = {"Paceline, fsdp=2": run_paceline(arguments.data)}
    ours = results["Paceline, fsdp=2"][0]
    for name, rows in DEEPSPEED_SETTINGS.items():
        results[f"DeepSpeed ZeRO-3, {name}"] = run_deepspeed(arguments.data, rows)
    table = [
        {
            "Trainer": name,
            "Tokens/s": f"{speed:.0f}",
            "Paceline's lead": f"{ours / speed:.2f}x",
            "Peak RSS of a rank, GiB": f"{memory:.2f}",
        }
        for name, (speed, memory) in results.items()
    ]
    print_table(table, "transformers", "deepspeed")


if __name__ == "__main__":
    main()
