"""One worker's part in an evaluation."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from paceline.data.loading.example import Example
from paceline.data.loading.run_data import RunData
from paceline.evaluation.subject import Subject
from paceline.runtime.heartbeat import PATIENCE_S, Heartbeat
from paceline.runtime.world import World
from paceline.spec.architecture import Architecture
from paceline.spec.errors import RunError, UserError
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import RunSettings
from paceline.train.building import build
from paceline.train.held_out import losses_on, ticking
from paceline.train.job import prepare_job
from paceline.train.start import cluster_for

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10.0


@dataclass(frozen=True)
class EvalResult:
    """A model's loss on some data, and how much data that was."""

    model: str
    step: int | None
    """The checkpoint's, if one was evaluated."""
    examples: int
    tokens: int
    targets: int
    """The tokens that the loss is taken on."""
    loss: float
    """The mean over the targets, in nats."""
    perplexity: float
    sources: dict[str, float]
    """The loss on each source of a mixture, by name."""


def work(
    settings: RunSettings, step: int | str | None, folder: RunFolder, world: World, heart: Heartbeat
) -> None:
    """One of the workers that a launcher starts. The result goes among the folder's events."""
    result = evaluate(settings, step, world, heart)
    if world.rank == 0:
        folder.record_event("finished", result=dataclasses.asdict(result))


def evaluate(
    settings: RunSettings, step: int | str | None, world: World, heart: Heartbeat
) -> EvalResult:
    subject = world.agree(lambda: Subject.find(settings, step))
    if len({*world.gather(subject.checkpoint and subject.checkpoint.step)}) > 1:
        raise UserError("The run has just saved. Give the command again, or name a --step.")
    cluster = world.agree_on_first(lambda: cluster_for(settings, world.size, world.node_size))
    job = world.agree(lambda: prepare_job(subject.settings, cluster, is_training=False))
    for notice in () if world.rank else job.data.train.notices:
        logger.warning("%s", notice)
    is_frozen = isinstance(job.source.architecture, Architecture) and not job.settings.lora.rank
    model, batcher, _ = build(job, world, is_frozen)
    world.agree(lambda: subject.load(model, job))
    data = job.data
    batches = data.held_out(data.order.batch_size) if data.held_out_size else _batches(data, world)
    found = losses_on(model, batcher, ticking(batches, partial(heart.expect, 1, PATIENCE_S)))
    if not math.isfinite(found.loss):
        raise RunError(
            f"The loss of {settings.model.name} is {found.loss}. Its weights may have diverged."
        )
    counts = (found.examples, found.tokens, found.targets.total())
    perplexity = math.inf if found.loss > 700 else math.exp(found.loss)
    step = subject.checkpoint.step if subject.checkpoint else None
    return EvalResult(settings.model.name, step, *counts, found.loss, perplexity, found.by_source)


def _batches(data: RunData, world: World) -> Iterator[tuple[str, list[Example]]]:
    said = time.monotonic()
    for step in range(1, data.order.steps + 1):
        examples, start = data.step(step), 0
        for name, count in (data.counts(step) or {"": len(examples)}).items():
            if count:
                yield name, examples[start : (start := start + count)]
        if world.rank == 0 and time.monotonic() - said > _SECONDS_BETWEEN_LINES:
            logger.info("batch %d/%d", step, data.order.steps)
            said = time.monotonic()
