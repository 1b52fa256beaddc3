"""Where sampling runs, and the placement in which it has the trainer's own devices."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Protocol, TypeVar

from paceline.parallel.model import ParallelModel
from paceline.parallel.whole import WholeWeights
from paceline.rl.engine import Demand, EngineSampler
from paceline.rl.sampler import Report, Request, Sampler
from paceline.runtime.backend import DTYPES
from paceline.runtime.world import World
from paceline.spec.errors import RunError, UserError
from paceline.train.job import Job

T = TypeVar("T")


class Placement(Protocol):
    """Every rank makes every call."""

    ahead: int
    """Of how many later steps the sampling may have begun before a step's update."""

    def sync(self) -> None:
        """Work that is begun after this samples from the trainer's weights as they are now."""

    def begin(self, work: Callable[[Sampler], T]) -> Callable[[], T]:
        """Rank 0 does it, after all that was begun before. What this gives waits for the result."""

    def close(self) -> None: ...


def _no_order() -> tuple[Sequence[Request], Collection[int]] | None:
    """What ends the other ranks' obeying. They pass it too, as only rank 0's value counts."""
    return None


class Together:
    """Each group of `tp` ranks is an engine. All obey rank 0, a few tokens at a time."""

    ahead = 0

    def __init__(
        self, job: Job, world: World, model: ParallelModel, tick: Callable[[], None]
    ) -> None:
        settings, self._world, self._model, self._tick = job.settings, world, model, tick
        self._tp = settings.rl.sampler_tp or job.layout.tp
        self._engines = world.size // self._tp
        shared = model.state_dict() if world.size == 1 else None
        self._engine = EngineSampler(Demand.of(job, self._engines), world, self._tp, shared)
        dtype = DTYPES[settings.training.precision]
        self._weights = None if shared else WholeWeights(model, dtype, world)

    def sync(self) -> None:
        self._model.refresh_copies()  # which the engine may share
        for some in self._weights or ():
            self._engine.load(some)

    def begin(self, work: Callable[[Sampler], T]) -> Callable[[], T]:
        return partial(self._run, work)

    def close(self) -> None: ...

    def advance(self, new: Sequence[Request], dropped: Collection[int]) -> list[Report]:
        self._world.first(lambda: (new, dropped))
        return self._obey(new, dropped)

    def _run(self, work: Callable[[Sampler], T]) -> T:
        """Rank 0 does the work with this as its sampler, while the others obey its orders."""

        def lead() -> T:
            try:
                result = work(self)
            except (UserError, RunError):  # after any other, the ranks may be out of step
                self._world.first(_no_order)
                raise
            self._world.first(_no_order)
            return result

        with self._engine.with_cache():
            while self._world.rank and (order := self._world.first(_no_order)):
                self._obey(*order)
            return self._world.agree_on_first(lead)

    def _obey(self, new: Sequence[Request], dropped: Collection[int]) -> list[Report]:
        self._tick()
        engine, place = divmod(self._world.rank, self._tp)
        mine = [each for each in new if each.group % self._engines == engine]
        try:
            reports: list[Report] | RunError = self._engine.advance(mine, dropped)
        except RunError as error:
            reports = error
        everyone = self._world.collect([] if place else reports)
        if failure := next((each for each in everyone if isinstance(each, RunError)), None):
            raise failure
        return [report for some in everyone if isinstance(some, list) for report in some]
