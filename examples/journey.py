"""A model's whole life, in a minute or two on two cores of a Linux machine, with no download.

    python examples/journey.py [FOLDER]

It is planned and pretrained on two ranks, one of which is killed and the other slowed. It goes on
in another layout, learns to chat and is rewarded, and at last answers a question over HTTP.
"""

import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tokenizers

SUMS = [(a, b, a + b) for a, b in itertools.product(range(10), repeat=2)]
QUESTION = "What is 7 + 8?"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "eos_token_id": 0,
}
PRETRAINING = """
model = { name = "blank", from_scratch = true }
data = { train = "sums.jsonl", seq_len = 64 }
training = { steps = 300, batch_size = 32, precision = "fp32" }
checkpoint = { every = 20 }
output = { dir = "base" }
"""


def main() -> None:
    write_inputs()
    paceline("plan pretrain.toml --devices 2")

    with started("train pretrain.toml --layout dp=2") as job:
        wait_for(job, "checkpoint_saved")
        say("Killing rank 1.")
        os.kill(pid_of(rank=1), signal.SIGKILL)
        wait_for(job, "resumed")
        say("Giving rank 0's core to a busy process too.")
        with busy_neighbour(pid_of(rank=0)):
            wait_for(job, "gain_measured")
        say("Stopping the job, as a scheduler would.")
    paceline("train pretrain.toml --layout tp=2")

    chats = "--data chats.jsonl --precision fp32"
    paceline(f"train --model base {chats} --epochs 12 --lr 1e-3 --out chat")
    paceline(f"rl --model chat {chats} --reward final_number --steps 12 --out rl")
    paceline("diagnose base --html report.html")
    paceline("export rl --out model")

    with started("serve --model model --port 0 --cache-gib 0.1", stderr=subprocess.PIPE) as server:
        assert server.stderr is not None
        url = next(found[0] for line in server.stderr if (found := re.search(r"http\S+/v1", line)))
        say(f"{QUESTION} {ask(url, QUESTION)}")


def write_inputs() -> None:
    """A model that is only a shape and a tokenizer, and sums as plain text and as questions."""
    texts = [{"text": f"{a} + {b} is {total}."} for a, b, total in SUMS]
    chats = [{"question": f"What is {a} + {b}?", "answer": f"{total}."} for a, b, total in SUMS]
    for name, rows in (("sums", texts * 20), ("chats", chats)):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("pretrain.toml").write_text(PRETRAINING)
    (blank := Path("blank")).mkdir()
    (blank / "config.json").write_text(json.dumps(CONFIG))
    tokenizer, words = tokenizers.ByteLevelBPETokenizer(), [*map(json.dumps, texts + chats)]
    tokenizer.train_from_iterator(words, 300, show_progress=False, special_tokens=["<eos>"])
    tokenizer.save(str(blank / "tokenizer.json"))


def say(words: str) -> None:
    print(f"\n{words}", flush=True)


def command(arguments: str) -> list[str]:
    say(f"$ paceline {arguments}")
    return [sys.executable, "-m", "paceline", *shlex.split(arguments)]


def paceline(arguments: str) -> None:
    subprocess.run(command(arguments), check=True)


@contextmanager
def started(arguments: str, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """It gets SIGTERM at the end."""
    with subprocess.Popen(command(arguments), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def events(name: str) -> list[dict[str, Any]]:
    path = Path("base/events.jsonl")
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, whole_lines) if event["event"] == name]


def wait_for(job: "subprocess.Popen[str]", name: str) -> None:
    while not events(name):
        if job.poll() is not None:
            sys.exit(f"The job ended before the event {name}.")
        time.sleep(0.05)


def pid_of(rank: int) -> int:
    return int([each["pid"] for each in events("worker_started") if each["rank"] == rank][-1])


@contextmanager
def busy_neighbour(pid: int) -> Iterator[None]:
    spin = [sys.executable, "-c", "while True: pass"]
    with ExitStack() as cleanup:
        for core in os.sched_getaffinity(pid):
            process = cleanup.enter_context(subprocess.Popen(spin, start_new_session=True))
            cleanup.callback(process.kill)
            os.sched_setaffinity(process.pid, {core})
        yield


def ask(url: str, question: str) -> str:
    body = {"model": "model", "messages": [{"role": "user", "content": question}], "temperature": 0}
    request = urllib.request.Request(
        f"{url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else time.strftime("runs/journey-%Y%m%d-%H%M%S"))
    folder.mkdir(parents=True)
    os.chdir(folder)
    main()
