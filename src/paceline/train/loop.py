"""One worker's run: start or resume, take the steps that are left, write the result."""

import os
import socket

from paceline.runtime import signals
from paceline.runtime.heartbeat import PATIENCE_S, Heartbeat
from paceline.runtime.world import World
from paceline.spec.errors import RunError, Stopped
from paceline.spec.settings import LEAST_HANG_TIMEOUT_S
from paceline.train import out_of_memory
from paceline.train.reporting import Reporter, open_reporter
from paceline.train.start import Request, Start, record_start, settle
from paceline.train.trainer import Trainer

_MOST_FAILED_STEPS_IN_A_ROW = 20


def work(request: Request, world: World, heart: Heartbeat) -> None:
    """One of the workers that the launcher starts."""
    run(settle(request, world, world.size), request, world, heart)


def run(start: Start, request: Request, world: World, heart: Heartbeat) -> None:
    if start.is_finished:
        return
    folder = start.job.folder
    world.agree_on_first(lambda: record_start(start, request.settings))
    folder.path.mkdir(parents=True, exist_ok=True)  # on a node that does not share rank 0's disk
    facts = {"rank": world.rank, "pid": os.getpid(), "host": socket.gethostname()}
    folder.record_event("worker_started", **facts)
    try:
        _Loop(start, world, heart).run()
    except Exception as error:
        if out_of_memory.is_out_of_memory(error):
            raise RunError(
                f"The device ran out of memory. {out_of_memory.ADVICE} {error}"
            ) from None
        raise


class _Loop:
    def __init__(self, start: Start, world: World, heart: Heartbeat) -> None:
        self._start, self._job, self._world, self._heart = start, start.job, world, heart
        self._trainer = Trainer(start.job, world)
        self._stop = signals.StopRequest()
        self._longest_step_s: float | None = None

    def run(self) -> None:
        with signals.handling(self._stop, *signals.STOP, signals.PAUSE):
            try:
                self._take_steps()
            except Exception:
                if self._world.size == 1:  # peers might never join the commit
                    self._trainer.saver.settle()
                raise
            self._finish()

    def _take_steps(self) -> None:
        data, trainer = self._job.data, self._trainer
        with open_reporter(
            self._start, self._world, trainer.progress.step, trainer.path
        ) as reporter:
            if data.held_out_size and trainer.progress.step == 0:
                reporter.held_out(0, self._held_out_loss())
            while trainer.progress.step < data.order.steps:
                self._step(reporter)
                self._save_or_leave()

    def _finish(self) -> None:
        self._be_patient()
        self._trainer.saver.save_now(self._trainer.progress)
        self._trainer.export()
        if self._world.rank == 0:
            self._job.folder.record_event("finished", step=self._trainer.progress.step)
        self._world.gather(None)  # no node may take the job for done before it is

    def _step(self, reporter: Reporter) -> None:
        job, trainer = self._job, self._trainer
        step, last = trainer.progress.step + 1, job.data.order.steps
        self._heart.expect(step, self._timeout_s())
        metrics = trainer.step()
        self._longest_step_s = max(self._longest_step_s or 0, metrics["step_time_s"])
        every = job.settings.training.eval_every
        if job.data.held_out_size and (step == last or (every and step % every == 0)):
            metrics["eval_loss"] = self._held_out_loss()
        reporter.step(metrics)

        failed = trainer.progress.skipped_in_a_row
        # One bad batch at the very end costs no model, but two are a sign of bad weights.
        if failed >= (min(2, last) if step == last else _MOST_FAILED_STEPS_IN_A_ROW):
            trainer.saver.settle()
            raise RunError(
                f"Training stopped at step {step}: {failed} in a row were skipped, the last "
                f"because {metrics['skipped']}. If it diverged, try a lower --lr."
            )

    def _save_or_leave(self) -> None:
        saver, progress = self._trainer.saver, self._trainer.progress
        if progress.step == self._job.data.order.steps:
            return
        wishes = self._world.gather((saver.is_due(progress.step), self._stop.cause))
        if any(cause for _, cause in wishes):
            self._leave()
        # Weights that keep failing must not push out the last checkpoints from before they did.
        if wishes[0][0] and progress.skipped_in_a_row < 2:
            self._be_patient()
            saver.save(progress)

    def _leave(self) -> None:
        trainer, step = self._trainer, self._trainer.progress.step
        self._be_patient()
        trainer.saver.save_now(trainer.progress)
        saved = trainer.saver.saved_step
        if self._world.rank == 0:
            self._job.folder.record_event("stopped", step=step, saved_step=saved)
        self._world.gather(None)
        state = "is saved" if saved == step else "is not saved"
        where = f"from step {saved:,}" if saved else "from the start"
        cause = None if self._stop.cause == signals.PAUSE else self._stop.cause
        raise Stopped(cause, f"Step {step:,} {state}. The same command goes on {where}.")

    def _held_out_loss(self) -> float:
        step = self._trainer.progress.step
        return self._trainer.held_out_loss(lambda: self._heart.expect(step, self._timeout_s()))

    def _timeout_s(self) -> float:
        if given := self._job.settings.recovery.hang_timeout_s:
            return given
        longest = self._longest_step_s
        return PATIENCE_S if longest is None else max(10 * longest, LEAST_HANG_TIMEOUT_S)

    def _be_patient(self) -> None:
        self._heart.expect(self._trainer.progress.step, max(PATIENCE_S, self._timeout_s()))
