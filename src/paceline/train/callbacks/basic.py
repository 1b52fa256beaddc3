"""The callbacks that evaluate, save and stop."""

import math
from typing import Any

from paceline.runtime.signals import StopRequest
from paceline.spec.errors import RunError
from paceline.train.trainer import Callback, Control, Trainer

_MOST_SKIPPED_STEPS_IN_A_ROW = 20


class Evaluator(Callback):
    """Adds the held-out metrics to a step's, as `eval_NAME`, and keeps track of the best."""

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], control: Control) -> None:
        step, every = trainer.progress.step, trainer.settings.training.eval_every
        is_due = trainer.is_done or (every and step % every == 0)
        if not (is_due and trainer.data.datasets.held_out_size):
            return
        found, best = trainer.algorithm.evaluate(step), trainer.progress.best
        metrics |= {f"eval_{name}": value for name, value in found.items()}
        loss = found.get("loss", -found.get("reward", math.nan))
        if trainer.settings.checkpoint.keep_best and loss < (best[1] if best else math.inf):
            trainer.progress = trainer.progress.model_copy(update={"best": (step, loss)})
            control.is_best = True


class Stopper(Callback):
    """Stops the run on a signal, or with an error once it has diverged."""

    def __init__(self, request: StopRequest) -> None:
        self._request = request

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], control: Control) -> None:
        control.should_stop = self._request.cause is not None
        step, skipped = trainer.progress.step, trainer.progress.skipped_in_a_row
        # One bad batch at the very end costs no model, but two are a sign of bad weights.
        most = min(2, step) if trainer.is_done else _MOST_SKIPPED_STEPS_IN_A_ROW
        if "skipped" in metrics and skipped >= most:
            trainer.checkpoints.wait()
            raise RunError(
                f"Training stopped at step {step}: {skipped} in a row were skipped, the last "
                f"because {metrics['skipped']}. If it diverged, try a lower --lr."
            )


class PeriodicSaver(Callback):
    """Saves in the background when that is due. The last step is saved after the loop."""

    def on_step_end(self, trainer: Trainer, metrics: dict[str, Any], control: Control) -> None:
        is_due = trainer.checkpoints.is_due(trainer.progress.step)
        control.should_save = control.is_best or (is_due and not control.is_spiking)

    def on_control(self, trainer: Trainer, control: Control) -> None:
        # Weights that keep failing must not push out the last checkpoints from before they did.
        is_failing = trainer.progress.skipped_in_a_row >= 2
        if control.should_save and not (is_failing or control.should_stop or trainer.is_done):
            trainer.checkpoints.save(trainer.progress)
