"""Send what a run measures to the run folder, the terminal and any trackers."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from paceline.health.change_points import Floats
from paceline.health.phases import Phases
from paceline.planner.cost.recomputation import Level
from paceline.runtime.backend import backend_of
from paceline.runtime.world import World
from paceline.spec.run.result import headline
from paceline.spec.settings.run_file import PLANNED, values_of
from paceline.spec.units import counted
from paceline.train.job import Job
from paceline.train.past import Past
from paceline.train.progress import ProgressDisplay
from paceline.train.start import Start
from paceline.train.trackers import open_trackers

_RECOMPUTED: dict[Level, str] = {
    "block": "everything",
    "feed_forward": "the feed-forward layer and norms",
    "norms": "the norms",
}


class Reporter:
    """Reports nothing, as on every rank but the first."""

    def step(self, metrics: Mapping[str, Any]) -> None: ...

    def held_out(self, step: int, figures: Mapping[str, float]) -> None: ...

    def phases(self, step: int, phases: Phases, factors: Floats) -> None: ...

    def event(self, name: str, line: str | None, facts: dict[str, Any]) -> None: ...


@contextmanager
def open_reporter(start: Start, world: World, steps_done: int, path: str) -> Iterator[Reporter]:
    """`path` says whose modules run."""
    with ExitStack() as cleanup:
        if world.rank:
            yield Reporter()
        else:
            yield _FirstRankReporter(start, world, steps_done, path, cleanup)


class _FirstRankReporter(Reporter):
    def __init__(
        self, start: Start, world: World, steps_done: int, path: str, cleanup: ExitStack
    ) -> None:
        job = start.job
        self._folder = job.folder
        self._trackers = open_trackers(job.settings, job.folder, steps_done, cleanup)
        self._exporter = None
        if address := job.settings.output.prometheus_address:
            from paceline.train.prometheus import Exporter

            self._exporter = Exporter(*address, cleanup)
            self._trackers.append(self._exporter.track)
        self._display = ProgressDisplay(job.data.order.steps, steps_done)
        cleanup.callback(self._display.close)
        if start.past:
            self._resumed(start.past, job, steps_done)
        levels = Counter(job.tuning.recompute)
        self._display.say(f"{_describe(job, world)}\nIt runs on {path}{_savings(job, levels)}.")
        self._folder.record_event("model_built", path=path, recompute=levels)

    def step(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        self._folder.record_metrics(metrics)
        self._display.show(metrics)
        self._track(
            step, {k: v for k, v in metrics.items() if not k.startswith("eval_") and k != "step"}
        )
        if "skipped" in metrics:
            self._folder.record_event("step_skipped", step=step, cause=metrics["skipped"])
            self._display.say(f"Step {step} was skipped: {metrics['skipped']}.")
        if held_out := {k[len("eval_") :]: v for k, v in metrics.items() if k.startswith("eval_")}:
            self.held_out(step, held_out)

    def held_out(self, step: int, figures: Mapping[str, float]) -> None:
        self._folder.record_event("evaluated", step=step, **figures)
        when = f"at step {step}" if step else "at the start"
        self._display.say(f"Held-out {headline(figures)} {when}")
        self._track(step, {f"eval_{name}": value for name, value in figures.items()})

    def phases(self, step: int, phases: Phases, factors: Floats) -> None:
        # Whole numbers are several times quicker to write, which counts with thousands of ranks.
        times = {
            f"{name[:-2]}_us": x * 1e6 for name, x in phases._asdict().items() if name != "work"
        }
        columns = times | {"flops": phases.work}
        self._folder.record_phases(
            {"step": step} | {k: x.astype(int).tolist() for k, x in columns.items()}
        )
        if self._exporter:
            self._exporter.track_ranks(phases, factors)

    def event(self, name: str, line: str | None, facts: dict[str, Any]) -> None:
        self._folder.record_event(name, **facts)
        if line:
            self._display.say(line)

    def _resumed(self, past: Past, job: Job, step: int) -> None:
        lost = self._folder.rewind(step)
        self._folder.record_event("resumed", step=step, lost_steps=lost)
        self._display.say(
            f"Resuming after step {step:,}." if step else "Starting from step 1 again."
        )
        before, now = values_of(past.settings), values_of(job.settings)
        if any(before[name] != now[name] for name in PLANNED):
            plan = {name.partition(".")[2]: now[name] for name in PLANNED}
            self._folder.record_event("replanned", step=step, devices=job.layout.devices, **plan)

    def _track(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
        for track in self._trackers:
            track(step, numbers)


def _describe(job: Job, world: World) -> str:
    settings, order = job.settings, job.data.order
    layout = f"({job.layout}) " if world.size > 1 else ""
    way = "from scratch" if settings.model.from_scratch else "all weights"
    if settings.lora.rank:
        way = f"LoRA of rank {settings.lora.rank}"
    if (training := settings.training).objective != "next_token":
        way += f", {training.objective}"
    rows = training.rows.replace("replies", "examples")
    return (
        f"Training {job.source.name} ({way}) on {world.size} x {backend_of(world.device).name} "
        f"{layout}in {settings.training.precision}: {order.per_epoch:,} {rows}, "
        f"{counted(order.steps, 'step')} of {order.batch_size:,}, "
        f"peak rate {settings.optimizer.lr:g}."
    )


def _savings(job: Job, levels: Counter[Level]) -> str:
    training, bits = job.settings.training, job.settings.lora.base_bits
    again = [f"{words} in {levels[key]}" for key, words in _RECOMPUTED.items() if levels[key]]
    names = job.settings.optimizer.in_16_bits
    narrow = [name.removeprefix("optimizer.").removesuffix("_dtype") for name in names]
    remarks = {
        "compiled": training.compile,
        "from captured graphs": job.plan.cuda_graphs,
        f"with {' and '.join(narrow).replace(' and', ',', len(narrow) // 3)} in bf16": narrow,
        f"in feed-forward tiles of {training.mlp_tile_tokens} tokens": training.mlp_tile_tokens,
        "with the blocks' inputs on the host": training.offload_activations,
        f"with frozen weights in {bits} bits": bits,
        "with the optimiser's state on the host": training.offload_optimizer,
        f"recomputing {' and '.join(again)} of {levels.total()} blocks": again,
    }
    return "".join(f", {remark}" for remark, holds in remarks.items() if holds)
