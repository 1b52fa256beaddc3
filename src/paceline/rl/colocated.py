"""Rollouts on the trainer's own devices."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch

from paceline.parallel.reshard import Resharder
from paceline.rl.engine import EngineSampler, SamplerConfig
from paceline.rl.episodes import Group, RolloutBatch
from paceline.rl.sampler import SampleOutput, SampleRequest
from paceline.rl.worker import RolloutWorker
from paceline.spec.cluster.layout import Layout
from paceline.spec.errors import RunError, UserError

T = TypeVar("T")


def _no_call() -> tuple[Sequence[SampleRequest], Collection[int]] | None:
    """Rank 0 broadcasts this None when it is done. The other ranks' values are ignored."""
    return None


class Colocated(RolloutWorker):
    """Runs an engine on each group of `tp` ranks. Rank 0 drives them, and the others follow."""

    def start(self) -> None:
        world, model = self.world, self.model
        self._tp = self.settings.rl.sampler_tp or Layout.parse(self.settings.parallel.layout).tp
        self._engines = world.size // self._tp
        config = SamplerConfig.of(self.settings, self.data, self._engines, model.buffers())
        shared = model.state_dict() if world.size == 1 else None
        self._engine, self._reshard = EngineSampler(config, world, self._tp, shared), None
        if shared is None:
            both = model.trained_weights(), self._engine.weights
            sources, targets = (world.gather([shard for shard, _ in each]) for each in both)
            self._reshard = Resharder(sources, targets, world.rank)
        self.update_weights()

    def update_weights(self) -> None:
        self.model.refresh_copies()  # which the engine may share
        if self._reshard:
            both = self.model.trained_weights(), self._engine.weights
            like = torch.empty(0, dtype=self.model.args.dtype, device=self.world.device)
            sources, targets = ([values for _, values in each] for each in both)
            self._reshard(sources, targets, like)

    def rollout(self, step: int) -> RolloutBatch:
        return self._lead(lambda: self.controller.rollout(step, self))

    def held_out(self, step: int) -> list[Group]:
        return self._lead(lambda: self.controller.held_out(step, self))

    def step(self, new: Sequence[SampleRequest], aborted: Collection[int]) -> list[SampleOutput]:
        self.world.first(lambda: (new, aborted))
        return self._step_engines(new, aborted)

    def _lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, while the other ranks repeat each of its calls of `step`."""

        def lead() -> T:
            try:
                result = work()
            except (UserError, RunError):  # after any other, the ranks may be out of step
                self.world.first(_no_call)
                raise
            self.world.first(_no_call)
            return result

        self._engine.wake()
        try:
            while self.world.rank and (call := self.world.first(_no_call)):
                self._step_engines(*call)
            return self.world.agree_on_first(lead)
        finally:
            self._engine.sleep()

    def _step_engines(
        self, new: Sequence[SampleRequest], aborted: Collection[int]
    ) -> list[SampleOutput]:
        self.watchdog.tick()
        engine, tp_rank = divmod(self.world.rank, self._tp)
        own = [each for each in new if each.group % self._engines == engine]
        try:
            outputs: list[SampleOutput] | RunError = self._engine.step(own, aborted)
        except RunError as error:
            outputs = error
        everyone = self.world.collect([] if tp_rank else outputs)
        if failure := next((each for each in everyone if isinstance(each, RunError)), None):
            raise failure
        return [output for some in everyone if isinstance(some, list) for output in some]
