"""Run a function on this node's workers, and restart them until it finishes."""

import logging
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousError,
    RendezvousHandler,
    RendezvousTimeoutError,
)

from paceline.launch.agent import Agent, Node
from paceline.launch.fork_server import ForkServer
from paceline.launch.local_workers import Finished, LocalWorkers
from paceline.launch.rendezvous import Rendezvous
from paceline.launch.supervisor import Supervisor
from paceline.launch.worker import Work
from paceline.measure.checkup import wait_until_fit
from paceline.runtime import compat, signals
from paceline.runtime.heartbeat import PATIENCE_S, Heartbeat
from paceline.runtime.joining import join_world
from paceline.runtime.world import World, launched_size, require_gpus
from paceline.spec.cluster.hosts import host_name
from paceline.spec.errors import Quarantined, RunError, Stopped, UserError
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import RunSettings

T = TypeVar("T")
logger = logging.getLogger(__name__)

_LINGER_S = 3.0  # for the other nodes to read how the job ended
_UNSEEN_FAULT_WAIT_S = 600.0
_SECOND_WAIT_S = 60.0
_QUARANTINE_POLL_S = 0.5


class Launcher:
    """Create it early, so that its workers' imports run while the caller checks its inputs."""

    def __init__(self, modules: Sequence[str], workers: int, settings: RunSettings) -> None:
        """`modules` are imported once, before any worker is forked."""
        require_gpus(workers)
        self._workers, self._settings = workers, settings
        self._rendezvous = Rendezvous(settings)
        self._fork_server = ForkServer(modules)

    def close(self) -> None:
        self._fork_server.close()

    def run(self, work: Work, folder: RunFolder) -> None:
        """Return once all workers have done `work`. After a fault, they are all started again."""
        rendezvous, recovery = self._rendezvous, self._settings.recovery
        rendezvous.share_secret(folder)
        supervisor = Supervisor(folder, recovery.max_restarts)
        workers = pickle.dumps(work), self._workers, self._fork_server
        node = Node(*workers, rendezvous, folder, recovery, supervisor)
        finishes = len(folder.events("finished"))

        def is_over() -> bool:
            return len(folder.events("finished")) > finishes

        def on_signal(cause: signal.Signals) -> None:
            is_first = node.stop.cause is None
            node.stop(cause)
            if node.workers is None:
                raise Stopped(cause)
            if is_first and cause == signal.SIGINT:
                logger.warning("Saving after this step. Press Ctrl-C again to leave at once.")

        with _contained(), signals.handling(on_signal, *signals.STOP):
            while not is_over():
                try:
                    if _serve(node, is_over) or is_over():
                        return
                except Quarantined as request:
                    quarantine(node, request.flops_per_s, is_over)
                    continue
                if node.stop.cause:
                    raise Stopped(node.stop.cause)
                logger.warning("This node has lost touch with the job, and tries to join it again.")


def launch_workers(work: Work, module: str, folder: RunFolder, workers: int) -> None:
    """Run work on this machine alone, with no restart after a fault."""
    settings = RunSettings.model_validate({"recovery": {"max_restarts": 0}})
    with closing(Launcher([module], workers, settings)) as launcher:
        launcher.run(work, folder)


def call_on_workers(function: Callable[[World, Heartbeat], T], module: str, workers: int) -> T:
    """Call it on `workers` local workers, and return rank 0's result. They import `module` first.

    Under another launcher, or for one worker, it is called in this process.
    """
    if launched_size() or workers == 1:
        with join_world() as world:
            return function(world, Heartbeat())
    with tempfile.TemporaryDirectory(prefix="paceline-") as name:
        folder, path = RunFolder(Path(name)), Path(name, "result.pickle")
        launch_workers(partial(_keep_result, function, path), module, folder, workers)
        return cast(T, pickle.loads(path.read_bytes()))


def _keep_result(function: Work, path: Path, world: World, heartbeat: Heartbeat) -> None:
    result = function(world, heartbeat)
    if world.rank == 0:
        path.write_bytes(pickle.dumps(result))


def _serve(node: Node, is_over: Callable[[], bool]) -> bool:
    """Take part in the job for as long as its store answers. True if the work is done."""
    rendezvous, handler = node.rendezvous, None
    try:
        if (handler := rendezvous.join(is_over)) is None:
            return True
        if not rendezvous.is_local:
            logger.info("Waiting for a place in the job, as %s.", rendezvous.address)
        node.supervisor.run(lambda: Agent(node, handler).attempt())
        _close(handler, rendezvous)
        return True
    except RendezvousClosedError:
        if is_over():
            return True
        raise RunError("The job has ended without finishing. Its other nodes say why.") from None
    except RendezvousTimeoutError:
        raise RunError(
            f"Fewer than {rendezvous.least} nodes came within {node.recovery.wait_s:g} s."
        ) from None
    except (RendezvousError, dist.DistError):
        return False
    except (UserError, RunError):
        if handler:
            _close(handler, rendezvous)
        raise
    finally:
        if handler:
            compat.leave_rendezvous(handler)


def _close(handler: RendezvousHandler, rendezvous: Rendezvous) -> None:
    with suppress(RendezvousError, dist.DistError):
        handler.shutdown()
    if rendezvous.is_host and not rendezvous.is_local:
        time.sleep(_LINGER_S)


@contextmanager
def _contained() -> Iterator[None]:
    """Keep PyTorch from logging each fault again, and from giving each round the same store."""
    torch_logger = logging.getLogger("torch.distributed")
    switch = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
    level, before = torch_logger.level, os.environ.get(switch)
    torch_logger.setLevel(logging.CRITICAL)
    os.environ[switch] = "1"
    try:
        yield
    finally:
        torch_logger.setLevel(level)
        os.environ.pop(switch)
        os.environ.update({} if before is None else {switch: before})


def quarantine(node: Node, flops_per_s: float, is_over: Callable[[], bool]) -> None:
    """Keep this slow node out of the job until it reaches that rate, or for a limited time.

    A rate of 0 means that no probe showed the fault, so only trying the job again can tell.
    """
    logger.warning("This node is slow, and the job goes on without it.")
    # The others may come to need it, and they do not wait for ever.
    longest_s = min(node.recovery.wait_s / 2, PATIENCE_S if flops_per_s else _UNSEEN_FAULT_WAIT_S)
    # A node that passed its probes before and was slow again must wait longer each time.
    least_s = _SECOND_WAIT_S * (2**node.times_quarantined - 1)
    node.times_quarantined += 1
    places = {
        rank: {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(node.size)}
        for rank in range(node.size if flops_per_s else 0)
    }
    work, start = pickle.dumps(partial(wait_until_fit, flops_per_s)), time.monotonic()
    workers = LocalWorkers(node.fork_server, work, places, PATIENCE_S, "")
    try:
        while (waited_s := time.monotonic() - start) < longest_s:
            if places and isinstance(workers.poll(), Finished) and waited_s >= least_s:
                break
            if is_over():
                return
            time.sleep(_QUARANTINE_POLL_S)
    finally:
        workers.kill()
    logger.info("This node asks for a place in the job again.")
    node.folder.record_event("node_returned", host=host_name(), after_s=time.monotonic() - start)
