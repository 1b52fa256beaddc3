"""Measure a model's loss on some data."""

from functools import partial
from typing import TYPE_CHECKING

from paceline.api.checks import require_inputs, workers_here
from paceline.launch.slurm_step import join_slurm_step
from paceline.spec.errors import UserError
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
    from paceline.launch.launcher import call_on_workers

    work = partial(worker.evaluate, settings, step)
    return call_on_workers(work, worker.__name__, workers_here(settings, 1))
