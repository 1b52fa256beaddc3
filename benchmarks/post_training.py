"""GRPO and DPO on SmolLM2-135M-Instruct in fp32 beside TRL, and tail batching. Usage:

python -m benchmarks.post_training [short long dpo tail broad]
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import rewards
from benchmarks.harness import MODEL, SHARED, isolated, peak_rss_gib, print_table
from paceline import api
from paceline.spec.run.folder import RunFolder

Rows = list[dict[str, Any]]

PROMPTS, GROUP, PAIRS, LR = 4, 8, 8, 1e-6
TOPICS = ["a lighthouse", "a lost dog", "the first snow", "a long train ride"]
TOPICS += ["a baker", "an old map", "a storm at sea", "two rivals"]


class Timing(NamedTuple):
    seconds: float
    peak_memory_gib: float
    mean_tokens: float = 0
    """Of a completion."""


def asking(texts: list[str]) -> Rows:
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def sums(count: int) -> Rows:
    draw = random.Random(0).randint
    return asking([f"What is {draw(1, 15)} + {draw(1, 15)}?" for _ in range(count)])


def stories() -> Rows:
    return asking([f"Write a long story about {topic}." for topic in TOPICS])


def pairs(count: int) -> Rows:
    """Each chat's own answer against the next chat's."""
    lines = (SHARED / "data/text/chat_benchmark.jsonl").read_text().splitlines()
    chats = [json.loads(line)["messages"] for line in lines[:count]]
    return [
        {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": other[-1:]}
        for chat, other in zip(chats, chats[1:] + chats[:1], strict=True)
    ]


def paceline_run(rows: Rows, values: dict[str, Any]) -> tuple[Rows, Rows]:
    """One epoch's metrics and events."""
    with tempfile.TemporaryDirectory() as name:
        (data := Path(name, "rows.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        values = {
            "model.name": MODEL,
            "data.train": str(data),
            "output.dir": f"{name}/run",
        } | values
        values |= {"training.precision": "fp32", "optimizer.lr": LR, "checkpoint.every": 0}
        settings = api.load_settings(None, values)
        folder = RunFolder((api.rl if settings.rl.rewards else api.train)(settings).run_dir)
        return folder.metrics(), folder.events()


def paceline_grpo(rows: Rows, max_tokens: int) -> Timing:
    values = {"training.batch_size": PROMPTS, "rl.group_size": GROUP, "rl.max_tokens": max_tokens}
    steps, _ = paceline_run(rows, values | {"rl.rewards": f"{rewards.__file__}:scrambled"})
    mean = sum(step["completion_tokens"] for step in steps) / len(steps)
    return Timing(sum(step["step_time_s"] for step in steps), peak_rss_gib(), mean)


def paceline_dpo(rows: Rows) -> Timing:
    """The time includes that of scoring the pairs with the reference."""
    steps, events = paceline_run(rows, {"training.objective": "dpo", "training.batch_size": PAIRS})
    scoring_s = sum(each["duration_s"] for each in events if each["event"] == "reference_scored")
    return Timing(scoring_s + sum(step["step_time_s"] for step in steps), peak_rss_gib())


def trl(kind: str, rows: Rows, at_once: int, **options: Any) -> Timing:
    """Without its default recomputation and bf16, which are slower here."""
    import torch
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    marks: list[float] = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_epoch_end = on_epoch_begin

    with tempfile.TemporaryDirectory() as out:
        config = getattr(trl, f"{kind}Config")(
            out,
            num_train_epochs=1,
            learning_rate=LR,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=(PAIRS if kind == "DPO" else PROMPTS * GROUP) // at_once,
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": torch.float32},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            logging_steps=1,
            **options,
        )
        given = {"reward_funcs": rewards.scrambled} if kind == "GRPO" else {}
        trainer = getattr(trl, f"{kind}Trainer")(
            MODEL, args=config, train_dataset=Dataset.from_list(rows), callbacks=[Clock()], **given
        )
        trainer.train()
    lengths = [x.get("completions/mean_length", 0) for x in trainer.state.log_history[:-1]]
    return Timing(marks[1] - marks[0], peak_rss_gib(), sum(lengths) / len(lengths))


def compare(title: str, count: int, contenders: dict[str, Callable[[], Timing]]) -> None:
    timings = {name: isolated(each) for name, each in contenders.items()}
    rows = [
        {
            title: name,
            "A second": f"{count / each.seconds:.2f}",
            "Paceline is": f"{each.seconds / timings['Paceline'].seconds:.2f}x",
            "GiB": f"{each.peak_memory_gib:.1f}",
            "Tokens a completion": f"{each.mean_tokens:.0f}" if each.mean_tokens else "",
        }
        for name, each in timings.items()
    ]
    print_table(rows, "trl")


def grpo(rows: Rows, max_tokens: int, sizes: tuple[int, ...]) -> None:
    options = {"num_generations": GROUP, "max_completion_length": max_tokens, "loss_type": "grpo"}
    peers = {f"TRL, {n} at once": partial(trl, "GRPO", rows, n, **options) for n in sizes}
    title, ours = f"Samples of up to {max_tokens} tokens", partial(paceline_grpo, rows, max_tokens)
    compare(title, len(rows) * GROUP, {"Paceline": ours, **peers})


def dpo() -> None:
    rows = pairs(2 * PAIRS)
    peers = {f"TRL, {n} at once": partial(trl, "DPO", rows, n) for n in (1, 2)}
    compare("Pairs", len(rows), {"Paceline": partial(paceline_dpo, rows), **peers})


def tail(temperature: float) -> None:
    """One prompt in eight asks for a story, and the others for a sum."""
    values = {"rl.rewards": f"{rewards.__file__}:constant", "rl.temperature": temperature}
    table = []
    for surplus in (0, 0.25):
        values |= {"rl.group_size": 4, "rl.max_tokens": 512, "rl.tail_batching": surplus}
        steps, _ = isolated(paceline_run, sums(56) + stories(), values)
        table.append(
            {
                "rl.tail_batching": surplus,
                "Sampling, s": f"{sum(x['sample_s'] for x in steps):.1f}",
                "Tokens kept": f"{sum(x['completion_tokens'] * x['samples'] for x in steps):,.0f}",
                "Each step's longest": " ".join(str(x["max_completion_tokens"]) for x in steps),
            }
        )
    print_table(table)


PARTS: dict[str, Callable[[], None]] = {
    "short": lambda: grpo(sums(3 * PROMPTS), 20, (8, 32)),
    "long": lambda: grpo(stories()[:PROMPTS], 200, (2, 8)),
    "dpo": dpo,
    "tail": partial(tail, 0.5),
    "broad": partial(tail, 1.0),  # the model then rambles on after many sums too
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
