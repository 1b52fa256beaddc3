"""One worker's run: start or resume, take the steps that are left, write the result."""

import dataclasses
import gc
import os
import time
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from paceline.checkpoint.owner import claim_place
from paceline.checkpoint.storage import open_storage
from paceline.health.policy import LeaveOut, MoveLayers, Rebalance, Reschedule
from paceline.runtime import affinity, garbage, signals
from paceline.runtime.heartbeat import PATIENCE_S, Heartbeat
from paceline.runtime.world import World
from paceline.spec.cluster.hosts import host_name
from paceline.spec.errors import LeftOut, RunError, Stopped, TryAgain
from paceline.spec.settings.sections import LEAST_HANG_TIMEOUT_S
from paceline.train import out_of_memory
from paceline.train.pacing import Order, Pacer, Probe
from paceline.train.profiling import Tracer
from paceline.train.reporting import Reporter, open_reporter
from paceline.train.rewinding import Rewind, SpikeWatch
from paceline.train.saving import ResultKept
from paceline.train.start import Request, Start, record_start, settle
from paceline.train.trainer import Trainer

_MOST_FAILED_STEPS_IN_A_ROW = 20


class _Decision(NamedTuple):
    """What all ranks do after a step."""

    is_due: bool
    """Whether to save."""
    order: Order
    rewind: Rewind | None
    is_leaving: bool


def work(kind: type[Trainer], request: Request, world: World, heart: Heartbeat) -> None:
    """One of the workers that the launcher starts."""
    run(kind, settle(request, world, world.size), request, world, heart)


def run(
    kind: type[Trainer], start: Start, request: Request, world: World, heart: Heartbeat
) -> None:
    if start.is_finished:
        return
    folder = start.job.folder
    if place := start.job.settings.checkpoint.dir:
        world.agree_on_first(
            lambda: claim_place(open_storage(place), folder, request.accept_changes)
        )
    # A finished run's files go on describing its result until its checkpoint has proved sound.
    was_finished = start.past is not None and start.past.is_finished
    record = partial(world.agree_on_first, partial(record_start, start, request.settings))
    if not was_finished:
        record()
    folder.path.mkdir(parents=True, exist_ok=True)  # on a node that does not share rank 0's disk
    if start.job.settings.health.bind_cores:
        affinity.bind(world.device, world.node_size)
    facts = {"rank": world.rank, "pid": os.getpid(), "host": host_name()}
    folder.record_event("worker_started", **facts)
    try:
        loop = _Loop(kind, start, world, heart)
        if was_finished:
            record()
        loop.run()
    except ResultKept:
        if was_finished and world.rank == 0:
            folder.record_event("result_kept")
        raise
    except Exception as error:
        if out_of_memory.is_out_of_memory(error):
            raise RunError(
                f"The device ran out of memory. {out_of_memory.ADVICE} {error}"
            ) from None
        raise


class _Loop:
    """All that happens between steps: reports, saves, responses to slow ranks, and leaving."""

    def __init__(self, kind: type[Trainer], start: Start, world: World, heart: Heartbeat) -> None:
        self._kind, self._step_in_hand, self._running = kind, 0, ExitStack()
        self._longest_step_s: float | None = None
        self._start, self._job, self._world, self._heart = start, start.job, world, heart
        self._build()
        self._stop = signals.StopRequest()
        chosen, last = self._job.settings.output.profiled_steps, self._job.data.order.steps
        self._tracer = Tracer(chosen, last, self._job.folder, world)

    def run(self) -> None:
        with signals.handling(self._stop, *signals.STOP, signals.PAUSE):
            try:
                self._take_steps()
            except Exception:
                if self._world.size == 1:  # peers might never join the commit
                    self._trainer.saver.settle()
                raise
            finally:
                self._running.close()
            self._finish()

    def _build(self) -> None:
        start = time.perf_counter()
        self._trainer = self._kind(self._job, self._world, self._tick)
        self._running.callback(self._trainer.close)
        self._be_patient()
        self._building_s = time.perf_counter() - start

    def _take_steps(self) -> None:
        data, done = self._job.data, self._trainer.progress.step
        with open_reporter(self._start, self._world, done, self._trainer.path) as reporter:
            if data.held_out_size and (done == 0 or self._start.forking is not None):
                reporter.held_out(done, self._trainer.evaluate())
            pacer = Pacer(self._job, self._world, reporter)
            is_watched = self._job.settings.recovery.rewinds and self._world.rank == 0
            self._spikes = (
                SpikeWatch(self._job.settings, self._job.folder, done) if is_watched else None
            )
            while self._trainer.progress.step < data.order.steps:
                with garbage.on_schedule():
                    stages = self._go_on(reporter, pacer)
                if stages:
                    self._move_layers(stages)
                    pacer.moved_to(self._job.stages)
            pacer.close(self._trainer.progress.step)

    def _go_on(self, reporter: Reporter, pacer: Pacer) -> tuple[range, ...] | None:
        """Take steps up to the last; or until layers are to move, and give their new stages."""
        trainer, last = self._trainer, self._job.data.order.steps
        while True:
            is_best = self._step(reporter)
            is_due, order, rewind, is_leaving = self._decide(pacer, is_best)
            step = trainer.progress.step
            if rewind:
                self._rewind(rewind)
            if step == last:
                return None
            if is_leaving:
                self._leave()
            if isinstance(order, Probe):
                assert trainer.timed is not None
                order = pacer.probe(order, step, trainer.timed, trainer.longest_micro_batch)
            match order:
                case Rebalance(speeds):
                    trainer.rebalance(speeds)
                case Reschedule(timing):
                    trainer.model.reschedule(timing)
                case MoveLayers(stages):
                    return stages
                case LeaveOut():
                    self._leave(order)
            # Weights that keep failing must not push out the last checkpoints from before they did.
            if is_due and trainer.progress.skipped_in_a_row < 2:
                self._be_patient()
                trainer.saver.save(trainer.progress)

    def _decide(self, pacer: Pacer, is_best: bool) -> _Decision:
        """In one gather. Rank 0 decides, except that a signal to any rank makes all leave."""
        trainer, last = self._trainer, self._job.data.order.steps
        assert trainer.timed is not None
        pacer.restart_s = self._building_s + 2 * trainer.saver.write_s + trainer.timed.seconds
        step, is_spiking = trainer.progress.step, bool(self._spikes and self._spikes.since)
        own = _Decision(
            is_due=is_best or (trainer.saver.is_due(step) and not is_spiking),
            order=pacer.order(step, trainer.timed, step == last),
            rewind=self._way_back(step),
            is_leaving=self._stop.cause is not None,
        )
        wishes = self._world.gather(own)
        return wishes[0]._replace(is_leaving=any(each.is_leaving for each in wishes))

    def _move_layers(self, stages: tuple[range, ...]) -> None:
        """Through a checkpoint, which loads into any layout."""
        self._be_patient()
        saver, step = self._trainer.saver, self._trainer.progress.step
        saver.save_now(self._trainer.progress)
        if saver.saved_step != step:
            return  # the failure has been reported, and the run goes on as it was
        saver.wait_for_commands(self._be_patient)
        saver.close()
        self._running.close()
        del saver, self._trainer
        gc.collect()
        self._job, self._longest_step_s = dataclasses.replace(self._job, moved_stages=stages), None
        self._build()

    def _way_back(self, step: int) -> Rewind | None:
        if self._spikes is None or self._spikes.since is None:
            return None
        return self._spikes.rewind(step, self._trainer.saver.steps)

    def _rewind(self, rewind: Rewind) -> None:
        """The workers start again, and find the skips among the events."""
        self._be_patient()
        saver, step = self._trainer.saver, self._trainer.progress.step
        saver.settle()
        saver.wait_for_commands(self._be_patient)
        saver.drop_after(rewind.to_step)
        if self._world.rank == 0:
            self._job.folder.record_event("rewound", step=step, **rewind._asdict())
        self._world.gather(None)
        raise TryAgain(
            f"The loss has been high since step {rewind.spike_step:,}. The run goes back to step "
            f"{rewind.to_step:,}, and skips the batches that led there."
        )

    def _finish(self) -> None:
        self._be_patient()
        self._trainer.saver.save_now(self._trainer.progress)
        self._trainer.export()
        self._trainer.saver.wait_for_commands(self._be_patient)
        if self._world.rank == 0:
            self._job.folder.record_event("finished", step=self._trainer.progress.step)
        self._world.gather(None)  # no node may take the job for done before it is

    def _step(self, reporter: Reporter) -> bool:
        """Take and report a step. True if it is to be kept as the best."""
        job, trainer = self._job, self._trainer
        step, last = trainer.progress.step + 1, job.data.order.steps
        self._step_in_hand = step
        self._tick()
        with self._tracer.step(step):
            metrics = trainer.step(self._tracer.takes(step))
            if self._tracer.takes(step):
                self._be_patient()  # for the trace to be written
        self._longest_step_s = max(self._longest_step_s or 0, metrics["step_time_s"])
        every, is_best = job.settings.training.eval_every, False
        if job.data.held_out_size and (step == last or (every and step % every == 0)):
            figures = trainer.evaluate()
            metrics |= {f"eval_{name}": value for name, value in figures.items()}
            is_best = job.settings.checkpoint.keep_best and trainer.note_best(figures)
        reporter.step(metrics)
        if self._spikes:
            self._spikes.observe(metrics)

        failed = trainer.progress.skipped_in_a_row
        # One bad batch at the very end costs no model, but two are a sign of bad weights.
        most = min(2, last) if step == last else _MOST_FAILED_STEPS_IN_A_ROW
        if "skipped" in metrics and failed >= most:
            trainer.saver.settle()
            raise RunError(
                f"Training stopped at step {step}: {failed} in a row were skipped, the last "
                f"because {metrics['skipped']}. If it diverged, try a lower --lr."
            )
        return is_best

    def _leave(self, left_out: LeaveOut | None = None) -> None:
        """Save, and then raise `Stopped`; or `LeftOut`, on the node that is."""
        trainer, step = self._trainer, self._trainer.progress.step
        self._be_patient()
        self._tracer.close(step)
        trainer.saver.save_now(trainer.progress)
        saved = trainer.saver.saved_step
        if self._world.rank == 0:
            self._job.folder.record_event("stopped", step=step, saved_step=saved)
        trainer.saver.wait_for_commands(self._be_patient)
        self._world.gather(None)
        if left_out and left_out.node == self._world.rank // self._world.node_size:
            raise LeftOut(left_out.flops_per_s)
        state = "is saved" if saved == step else "is not saved"
        where = f"from step {saved:,}" if saved else "from the start"
        cause = None if self._stop.cause == signals.PAUSE else self._stop.cause
        raise Stopped(cause, f"Step {step:,} {state}. The same command goes on {where}.")

    def _tick(self) -> None:
        self._heart.expect(self._step_in_hand, self._timeout_s())

    def _timeout_s(self) -> float:
        if given := self._job.settings.recovery.hang_timeout_s:
            return given
        longest = self._longest_step_s
        return PATIENCE_S if longest is None else max(10 * longest, LEAST_HANG_TIMEOUT_S)

    def _be_patient(self) -> None:
        """Tell the launcher that what comes next may take far longer than a step."""
        self._heart.expect(self._trainer.progress.step, max(PATIENCE_S, self._timeout_s()))
