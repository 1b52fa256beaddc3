"""Bring every rank each step's scored groups, from wherever they are sampled."""

from collections import deque
from collections.abc import Callable
from functools import partial

from paceline.parallel.model import ParallelModel
from paceline.rl.controller import Controller, Experience
from paceline.rl.episodes import Group
from paceline.rl.placement import Placement, Together
from paceline.rl.sampler import Sampler
from paceline.runtime.world import World
from paceline.train.job import Job


class Supply:
    """Every rank makes every call, and only rank 0 has the `controller`."""

    def __init__(
        self,
        job: Job,
        world: World,
        model: ParallelModel,
        controller: Controller | None,
        tick: Callable[[], None],
    ) -> None:
        self._controller, self._last_step = controller, job.data.order.steps
        self._placement: Placement
        if job.settings.rl.placement == "together":
            self._placement = Together(job, world, model, tick)
        else:
            from paceline.rl.apart import Apart  # Ray is an extra

            self._placement = Apart(job, world, model, tick)
        self._begun: deque[tuple[int, Callable[[], Experience]]] = deque()
        """For this step and later ones: the step at which each began, and a wait for it."""

    def take(self, step: int) -> tuple[Experience, int]:
        """A step's experience, and by how many steps the weights that sampled it lag.

        Where the samplers are apart, later steps' sampling is begun too, and goes on meanwhile.
        """
        last = min(step + self._placement.ahead, self._last_step)
        for later in range(step + len(self._begun), last + 1):
            self._begun.append((step, self._placement.begin(partial(self._experience, later))))
        begun_at, wait = self._begun.popleft()
        return wait(), step - begun_at

    def held_out(self, step: int) -> list[Group]:
        return self._placement.begin(partial(self._held_out, step))()

    def sync(self) -> None:
        """Sampling that begins after this has the trainer's weights as they are now."""
        self._placement.sync()

    def close(self) -> None:
        self._placement.close()

    def _experience(self, step: int, sampler: Sampler) -> Experience:
        assert self._controller is not None
        return self._controller.experience(step, sampler)

    def _held_out(self, step: int, sampler: Sampler) -> list[Group]:
        assert self._controller is not None
        return self._controller.held_out(step, sampler)
