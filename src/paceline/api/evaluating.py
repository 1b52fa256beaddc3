"""Measure a model's loss on some data."""

import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.api.checks import require_inputs, workers_here
from paceline.launch.slurm_step import join_slurm_step
from paceline.spec.errors import UserError
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.run_file import override, values_of
from paceline.spec.settings.sections import RunSettings

if TYPE_CHECKING:
    from paceline.evaluation.worker import EvalResult

_USED = (
    *("model.", "data.", "parallel."),
    *(f"training.{key}" for key in ("batch_size", "seed", "precision", "micro_batch_tokens")),
)
_UNUSED = ("data.eval", "data.skip", "model.from_scratch")


def evaluate(settings: RunSettings, *, step: int | str | None = None) -> "EvalResult":
    """Measure the loss of a model, an adapter, a checkpoint, or a run at a `step` or its "best".

    It uses `data.eval` if there is one, and otherwise the training data: all of it, or a random
    `training.steps` batches. With `data.holdout`, it uses all that is held out.
    """
    data, training = settings.data, settings.training
    if settings.rl.rewards or training.rows != "replies":
        what = "rl.rewards" if settings.rl.rewards else f"--objective {training.objective}"
        raise UserError(
            f"`paceline eval` measures the loss on the next token, and cannot use {what}. "
            "A run judges rewards and pairs itself, on its --eval-data."
        )
    given = values_of(settings)
    values = {k: x for k, x in given.items() if k.startswith(_USED) and k not in _UNUSED}
    values |= {"data.train": data.eval, "data.mixture": {}, "data.holdout": 0} if data.eval else {}
    values |= {"training.steps": training.steps, "training.tokens": training.tokens}
    values |= {} if values["data.mixture"] else {"training.epochs": 1}
    settings = join_slurm_step(override(RunSettings(), values))
    require_inputs(settings, needs_output=False)
    if settings.parallel.nodes or settings.is_on_ray:
        raise UserError(
            "For several machines, run `paceline eval` under torchrun, or a task a device."
        )

    from paceline.evaluation import worker
    from paceline.launch.launcher import launch_workers
    from paceline.runtime.heartbeat import Heartbeat
    from paceline.runtime.joining import join_world
    from paceline.runtime.world import launched_size

    if launched_size() or (workers := workers_here(settings, 1)) == 1:
        with join_world() as world, Heartbeat(None) as heartbeat:
            return worker.evaluate(settings, step, world, heartbeat)
    with tempfile.TemporaryDirectory(prefix="paceline-") as name:
        folder = RunFolder(Path(name))
        work = partial(worker.work, settings, step, folder)
        launch_workers(work, worker.__name__, folder, workers)
        return worker.EvalResult(**folder.events("finished")[0]["result"])
