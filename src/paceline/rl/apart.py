"""The placement in which samplers are Ray actors, which work on while the trainer updates."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import ray
import torch
from ray.exceptions import RayActorError, RayTaskError

from paceline.parallel.model import ParallelModel
from paceline.parallel.whole import WholeWeights
from paceline.rl.engine import Demand, EngineSampler
from paceline.rl.sampler import Report, Request, Sampler
from paceline.runtime import ray_cluster
from paceline.runtime.backend import DTYPES
from paceline.runtime.heartbeat import PATIENCE_S
from paceline.runtime.joining import join_local_world
from paceline.runtime.world import World
from paceline.spec.errors import RunError, UserError
from paceline.spec.settings.sections import LEAST_HANG_TIMEOUT_S
from paceline.train.job import Job

T = TypeVar("T")

logger = logging.getLogger(__name__)

_MOST_LOSSES_IN_A_ROW, _GLANCE_S = 3, 0.25


class Apart:
    """A thread of rank 0 takes the work and the new weights in turn, so the lag is exact."""

    def __init__(
        self, job: Job, world: World, model: ParallelModel, tick: Callable[[], None]
    ) -> None:
        self._world, self._tick, self.ahead = world, tick, job.settings.rl.ahead
        self._weights = WholeWeights(model, DTYPES[job.settings.training.precision], world)
        self._cleanup, self._thread = ExitStack(), ThreadPoolExecutor(1, "rollouts")
        self._fleet = world.agree(
            lambda: None if world.rank else _Fleet(job, world.size, self._cleanup)
        )

    def sync(self) -> None:
        version = [ray.put(_as_bytes(some)) if self._fleet else None for some in self._weights]
        if self._fleet:
            self._thread.submit(self._fleet.use, version)

    def begin(self, work: Callable[[Sampler], T]) -> Callable[[], T]:
        return partial(
            self._wait, self._thread.submit(work, self._fleet) if self._fleet else Future()
        )

    def close(self) -> None:
        if self._fleet:
            self._fleet.is_closing.set()
        self._thread.shutdown(cancel_futures=True)
        self._cleanup.close()

    def _wait(self, work: Future[T]) -> T:
        while not self._world.first(lambda: bool(wait([work], _GLANCE_S).done)):
            self._tick()  # the fleet watches the samplers
        return self._world.agree_on_first(work.result)


class _Fleet:
    def __init__(self, job: Job, trainers: int, cleanup: ExitStack) -> None:
        rl = job.settings.rl
        cleanup.enter_context(ray_cluster.connected(job.settings.parallel.ray_address))
        options = ray_cluster.share_of_each(trainers + rl.samplers)
        start = partial(ray.remote(**options)(_Actor).remote, Demand.of(job, rl.samplers))
        self._members = [_Member(number, start, job) for number in range(rl.samplers)]
        for each in self._members:
            cleanup.callback(each.dismiss)
        self.is_closing = threading.Event()

    def use(self, version: list[Any]) -> None:
        for each in self._members:
            each.version = version

    def advance(self, new: Sequence[Request], dropped: Collection[int]) -> list[Report]:
        if self.is_closing.is_set():
            raise RunError("The run is over.")
        for number, each in enumerate(self._members):
            each.order([x for x in new if x.group % len(self._members) == number], dropped)
        calls = {each.call: each for each in self._members if each.call}
        done = ray.wait([*calls], timeout=_GLANCE_S)[0] if calls else []
        return [report for call, each in calls.items() for report in each.hear(call in done)]


class _Member:
    """One sampler, and enough about it to put another in its place."""

    def __init__(self, number: int, start: Callable[[], Any], job: Job) -> None:
        self._number, self._start, self._job, self._actor = number, start, job, start()
        self.version: list[Any] = []
        self.call: Any = None
        self._loaded: list[Any] | None = None
        self._unfinished: dict[int, Request] = {}
        self._told: set[int] = set()
        self._losses, self._called, self._deadline = 0, 0.0, 0.0
        self._loading_s: float | None = None
        """What its first call took, with its start. Later weights are given that long to load."""

    def order(self, new: Sequence[Request], dropped: Collection[int]) -> None:
        """It has one call at a time, which brings it up to date."""
        self._unfinished |= {each.number: each for each in new}
        for number in dropped:
            self._unfinished.pop(number, None)
        if self.call or not self._unfinished:
            return
        untold = [each for number, each in self._unfinished.items() if number not in self._told]
        weights = [] if self._loaded is self.version else self.version
        self.call = self._actor.advance.remote(weights, untold, self._told - {*self._unfinished})
        self._loaded, self._told = self.version, {*self._unfinished}
        self._called = time.monotonic()
        self._deadline = self._called + self._patience_s(bool(weights))

    def hear(self, is_done: bool) -> list[Report]:
        if not is_done:
            return self._replace("hung") if time.monotonic() > self._deadline else []
        try:
            reports: list[Report] = ray.get(self.call)
        except RayActorError:
            return self._replace("died")
        except RayTaskError as error:
            if isinstance(error.cause, UserError | RunError):
                raise error.cause from None
            return self._replace(f"failed with {error.cause!r}")
        self._loading_s = self._loading_s or time.monotonic() - self._called
        self.call, reports = None, [each for each in reports if each.number in self._unfinished]
        for each in (each for each in reports if each.result):
            del self._unfinished[each.number]
            self._losses = 0
        return reports

    def dismiss(self) -> None:
        ray.kill(self._actor)

    def _patience_s(self, is_loading: bool) -> float:
        if self._loading_s is None:
            return PATIENCE_S
        usual_s = self._job.settings.recovery.hang_timeout_s or LEAST_HANG_TIMEOUT_S
        return usual_s + self._loading_s * is_loading

    def _replace(self, cause: str) -> list[Report]:
        """Its requests begin again with the same seeds and weights, so nothing is lost but time."""
        self._losses += 1
        if self._losses > _MOST_LOSSES_IN_A_ROW:
            raise RunError(f"Sampler {self._number} {cause}, and so did those before it.")
        logger.warning("Sampler %d %s. Another takes its place.", self._number, cause)
        self._job.folder.record_event("sampler_lost", sampler=self._number, cause=cause)
        self.dismiss()
        self._actor, self.call, self._loaded, self._told = self._start(), None, None, set()
        self._loading_s = None
        return []


class _Actor:
    def __init__(self, demand: Demand) -> None:
        self._demand, self._held = demand, ExitStack()
        self._engine: EngineSampler | None = None

    def advance(self, weights: list[Any], new: list[Request], dropped: set[int]) -> list[Report]:
        if self._engine is None:  # here, since Ray gives a constructor's error only as a death
            world = self._held.enter_context(join_local_world(None, 0, 1))
            self._engine = EngineSampler(self._demand, world)
            self._held.enter_context(self._engine.with_cache())
        dtype = DTYPES[self._demand.settings.training.precision]
        for some in map(ray.get, weights):
            self._engine.load({name: torch.tensor(x).view(dtype) for name, x in some.items()})
        return self._engine.advance(new, dropped)


def _as_bytes(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Ray shares NumPy's arrays without copying them, and NumPy has no bf16."""
    return {name: each.cpu().view(torch.uint8).numpy() for name, each in tensors.items()}
