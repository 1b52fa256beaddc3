"""Send what a run measures to the run folder, the terminal and any trackers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from paceline.runtime.devices import device_name
from paceline.runtime.world import World
from paceline.train.job import Job
from paceline.train.progress import ProgressDisplay
from paceline.train.trackers import open_trackers


class Reporter:
    """Reports nothing, as on every rank but the first."""

    def step(self, metrics: Mapping[str, Any]) -> None: ...

    def held_out(self, step: int, loss: float) -> None: ...


@contextmanager
def open_reporter(job: Job, world: World) -> Iterator[Reporter]:
    with ExitStack() as cleanup:
        yield Reporter() if world.rank else _FirstRankReporter(job, world, cleanup)


class _FirstRankReporter(Reporter):
    def __init__(self, job: Job, world: World, cleanup: ExitStack) -> None:
        self._folder = job.folder
        self._trackers = open_trackers(job.settings, job.folder, cleanup)
        self._display = ProgressDisplay(job.data.order.steps)
        cleanup.callback(self._display.close)
        self._display.say(_describe(job, world))

    def step(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        self._folder.record_metrics(metrics)
        self._display.show(metrics)
        self._track(step, {k: v for k, v in metrics.items() if k not in ("step", "eval_loss")})
        if "skipped" in metrics:
            self._folder.record_event("step_skipped", step=step, cause=metrics["skipped"])
            self._display.say(f"Step {step} was skipped: {metrics['skipped']}.")
        if "eval_loss" in metrics:
            self.held_out(step, metrics["eval_loss"])

    def held_out(self, step: int, loss: float) -> None:
        self._folder.record_event("evaluated", step=step, loss=loss)
        self._display.say(
            f"Held-out loss {loss:.4f} " + (f"at step {step}" if step else "at the start")
        )
        self._track(step, {"eval_loss": loss})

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
    return (
        f"Training {job.source.name} ({way}) on {world.size} x {device_name(world.device)} "
        f"{layout}in {settings.training.precision}: {order.per_epoch:,} examples, "
        f"{order.steps:,} steps of {order.batch_size:,}, peak rate {settings.optimizer.lr:g}."
    )
