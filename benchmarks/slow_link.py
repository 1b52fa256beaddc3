"""Two pipeline stages on two test hosts, with a link that is limited to be slow.

There are 16 micro-batches, and a transfer takes half of a stage's two passes. As root:

    python -m benchmarks.slow_link
"""

import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import SHARED, SMALL_CONFIG, print_table, write_small_model
from benchmarks.hosts import two_hosts
from paceline.planner.pipeline.adapting import adapted, best_timing
from paceline.planner.pipeline.schedules import make_schedule
from paceline.planner.pipeline.simulator import StageTimes, simulate
from paceline.spec.run.folder import RunFolder

DATA, MICRO_BATCHES, TOKENS = SHARED / "data/text/shakespeare.txt", 16, 256
_LAST_STEPS, _ROUNDS = 4, 3


def train(model: Path, schedule: str, rate: str | None, responds: bool) -> RunFolder:
    out = Path(tempfile.mkdtemp(dir=model))
    flags = ["-m", "paceline", "train", f"--model={model}", f"--data={DATA}", f"--out={out}"]
    flags += ["--from-scratch", "--precision=fp32", f"--seq-len={TOKENS}", "--layout=pp=2"]
    flags += [f"--batch-size={MICRO_BATCHES}", f"--steps={12 if responds else 6}", "--save-every=0"]
    values = [f"parallel.schedule={schedule}", f"training.micro_batch_tokens={TOKENS}"]
    values += [f"parallel.stages_per_rank={1 + (schedule == 'interleaved')}"]
    values += [f"health.respond={str(responds).lower()}"]
    with two_hosts() as hosts:
        if rate:
            hosts.limit_rate(rate, burst="4kb")
        hosts.torchrun(1, [*flags, *(f"--set={each}" for each in values)], timeout_s=600)
    return RunFolder(out)


def step_s(run: RunFolder) -> float:
    return float(statistics.median(each["step_time_s"] for each in run.metrics()[-_LAST_STEPS:]))


def simulated() -> str:
    stages, transfers = [StageTimes(1 / 3, 1 / 3, 1 / 3)] * 8, [0, 0, 0, 0.5, 0, 0, 0, 0]
    made = adapted(best_timing(stages, transfers, MICRO_BATCHES, MICRO_BATCHES), MICRO_BATCHES)[0]
    schedules = (made, make_schedule(8, MICRO_BATCHES), make_schedule(8, MICRO_BATCHES, split=True))
    least = 7 / 3 + 0.5 + MICRO_BATCHES  # the last stage's wait for its first input, and its work
    new, plain, split = (
        simulate(each, stages, transfers, queued=True) / least for each in schedules
    )
    return (
        f"Simulated at 8 stages: {new:.3f} of the bound; 1f1b {plain:.2f}, zero_bubble {split:.2f}"
    )


def one_round(model: Path) -> dict[str, RunFolder]:
    """The link's rate is set anew from the first run, because a shared machine's speed drifts."""
    runs = {"1f1b, on a fast link": (fast := train(model, "1f1b", None, False))}
    passes_s = statistics.median(
        max(map(sum, zip(step["forward_us"], step["backward_us"], strict=True))) / 1e6
        for step in fast.phases()[-_LAST_STEPS:]
    )
    bits = 32 * TOKENS * int(str(SMALL_CONFIG["hidden_size"])) * 1514 / 1448  # with headers
    rate = f"{bits / (passes_s / MICRO_BATCHES / 2) / 1e3:.0f}kbit"
    print(f"At {rate}. A stage's two passes take {passes_s / MICRO_BATCHES * 1e3:.0f} ms.")
    for each in ("1f1b", "zero_bubble"):
        runs[each] = train(model, each, rate, False)
        runs[f"Responding, from {each}"] = train(model, each, rate, True)
    return runs | {"interleaved": train(model, "interleaved", rate, False)}


def row(label: str, rounds: list[dict[str, RunFolder]]) -> dict[str, str]:
    links = [link for runs in rounds for link in runs[label].events("slow_link")]
    ratios = [step_s(runs[label]) / step_s(runs["Responding, from 1f1b"]) for runs in rounds]
    return {
        "Schedule": label,
        "Link named": ", ".join(f"{e['ranks']}, {e['transfer_s'] * 1e3:.0f} ms" for e in links),
        "Step, s": ", ".join(f"{step_s(runs[label]):.2f}" for runs in rounds),
        "Against responding: median of the rounds": f"{statistics.median(ratios):.2f}x",
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_small_model(Path(name), DATA)
        rounds = [one_round(Path(name)) for _ in range(_ROUNDS)]
        print_table([row(label, rounds) for label in rounds[0]])
    print(f"\n{simulated()}")


if __name__ == "__main__":
    main()
