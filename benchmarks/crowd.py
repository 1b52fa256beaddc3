"""Waves of 200 clients at once, a fifth of whom hang up, and the server's memory after each.

python -m benchmarks.crowd
"""

import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx

from benchmarks.chats import Request, chat_requests
from benchmarks.harness import MODEL, print_table

CLIENTS, WAVES, NEW_TOKENS, PATIENCE_S = 200, 12, 16, 2.0
OUTCOMES = ("Answered", "429", "Hung up")


def ask(http: httpx.Client, number: int, request: Request) -> str:
    body = {"prompt": request.prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True}
    is_impatient = number % 5 == 0
    try:
        reply = http.post("/v1/completions", json=body, timeout=PATIENCE_S if is_impatient else 600)
    except httpx.ReadTimeout:
        assert is_impatient
        return "Hung up"
    if reply.status_code == 429:
        return "429"
    assert reply.json()["usage"]["completion_tokens"] == NEW_TOKENS
    return "Answered"


def state(http: httpx.Client, pid: int) -> dict[str, str]:
    time.sleep(2)
    held = re.findall(r"\npaceline_cache_pages_held (\d+)", http.get("/metrics").text)[0]
    kib = re.findall(r"Vm(?:HWM|RSS):\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    peak, now = (f"{int(each) / 1024:,.0f}" for each in kib)
    return {"Pages held": held, "Memory, MiB": now, "Peak so far, MiB": peak}


def main() -> None:
    requests, rows = chat_requests(2 * CLIENTS), []
    command = [sys.executable, "-m", "paceline", "serve", f"--model={MODEL}", "--port=0"]
    command += ["--precision=fp32", "--cache-gib=0.5", "--max-queue=32"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            url = next(x for line in server.stderr for x in re.findall(r"http://[\d.:]+", line))
            http = httpx.Client(
                base_url=url, trust_env=False, limits=httpx.Limits(max_connections=None)
            )
            for wave in range(WAVES + 1):
                some = random.Random(wave).sample(requests, CLIENTS if wave else 0)
                with ThreadPoolExecutor(CLIENTS) as pool:
                    counts = Counter(pool.map(partial(ask, http), range(CLIENTS), some))
                rows.append(
                    {"Wave": wave, **{x: counts[x] for x in OUTCOMES}, **state(http, server.pid)}
                )
        finally:
            server.terminate()
    print_table(rows)


if __name__ == "__main__":
    main()
