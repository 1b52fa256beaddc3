"""One node's part in PyTorch's elastic launcher: meet the others, start workers, and watch them.

PyTorch's own agent knows only that a process has exited. This one also notices hangs and silent
nodes, names the first cause on all nodes, and lets the workers save before it stops them.
"""

import dataclasses
import logging
import signal
import time
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import RendezvousHandler

from paceline.launch.crew import Crew, Finished, Left, Outcome
from paceline.launch.faults import Fault, first_cause, reason_to_stop
from paceline.launch.nursery import Nursery
from paceline.launch.peers import Peers
from paceline.launch.rendezvous import Rendezvous
from paceline.runtime import compat, secret, signals
from paceline.spec.cluster.hosts import host_name
from paceline.spec.errors import LeftOut, RunError, Stopped, UserError
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import LEAST_HANG_TIMEOUT_S, RecoverySettings

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_ECHO_WAIT_S = 1.5  # for the fault behind an echo to show


@dataclasses.dataclass
class Post:
    """What a node's launcher keeps from one agent to the next."""

    work: bytes
    workers: int
    nursery: Nursery
    rendezvous: Rendezvous
    folder: RunFolder
    recovery: RecoverySettings
    stop: signals.StopRequest = dataclasses.field(default_factory=signals.StopRequest)
    faults: list[Fault] = dataclasses.field(default_factory=list)
    crew: Crew | None = None
    times_left_out: int = 0


class Agent(SimpleElasticAgent):
    """PyTorch's `run` calls the first four methods, whose names and arguments are its own."""

    _peers: Peers

    def __init__(self, post: Post, handler: RendezvousHandler) -> None:
        spec = WorkerSpec(
            "worker",
            post.workers,
            handler,
            entrypoint="paceline",
            max_restarts=1 << 30,  # `reason_to_stop` decides
            monitor_interval=_POLL_S,
        )
        super().__init__(spec, exit_barrier_timeout=post.recovery.node_timeout_s)
        self._post = post
        self._echo_since: float | None = None
        self._spares: int | None = None

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        post, group, rendezvous = self._post, worker_group, self._post.rendezvous
        assert group.store and group.group_rank is not None and group.group_world_size
        host = "" if rendezvous.is_local else f"{host_name()} ({rendezvous.address})"
        place = (group.group_rank, group.group_world_size, post.workers, host)
        self._peers = Peers(group.store, *place, post.recovery.node_timeout_s)
        shared = {
            secret.VARIABLE: rendezvous.secret,
            "MASTER_ADDR": str(group.master_addr),
            "MASTER_PORT": str(group.master_port),
            "WORLD_SIZE": str(group.workers[0].world_size),
            "LOCAL_WORLD_SIZE": str(post.workers),
        }
        environments = {
            each.global_rank: shared
            | {"RANK": str(each.global_rank), "LOCAL_RANK": str(each.local_rank)}
            for each in group.workers
        }
        silence_s = post.recovery.hang_timeout_s or LEAST_HANG_TIMEOUT_S
        with self._peers.beating():  # the first fork waits for the nursery's imports
            post.crew = Crew(post.nursery, post.work, environments, silence_s, host)
        self._echo_since = None
        return dict(enumerate(post.crew.pids))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._count_spares(worker_group)
        outcome = self._poll()
        if isinstance(outcome, Finished):
            ranks = (worker.global_rank for worker in worker_group.workers)
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(ranks))
        return RunResult(WorkerState.FAILED if outcome else WorkerState.HEALTHY)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        if worker_group.state == WorkerState.HEALTHY and self._post.crew:
            logger.info("A node is waiting to join. The workers save, and start again with it.")
            while self._poll() is None:
                # Again and again, as they may still be starting.
                self._post.crew.send(signals.PAUSE)
                time.sleep(_POLL_S)
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        post = self._post
        if post.crew:
            post.crew.kill()
        post.crew = None

    def _count_spares(self, group: WorkerGroup) -> None:
        """For rank 0 to read, when it weighs leaving a node out."""
        count = compat.spare_nodes(group.spec.rdzv_handler)
        if group.group_rank == 0 and not self._post.rendezvous.is_local and count != self._spares:
            self._post.folder.record_event("spares", nodes=count)
            self._spares = count

    def _poll(self) -> Outcome | None:
        """None while the workers are at work. Raises if the job is to end."""
        post, crew = self._post, self._post.crew
        assert crew is not None
        outcome = crew.poll()
        if post.stop.cause:
            if crew.step == 0:  # there is nothing to save yet
                raise Stopped(post.stop.cause)
            crew.send(signals.PAUSE)
        if isinstance(outcome, Left) and (cause := post.stop.cause or outcome.cause):
            raise Stopped(cause, outcome.message)
        if isinstance(outcome, Left | Finished):
            self._peers.say_done()
            if isinstance(outcome, Left) and outcome.needed_flops_per_s is not None:
                raise LeftOut(outcome.needed_flops_per_s)
            return outcome
        if outcome and post.stop.cause:
            raise Stopped(post.stop.cause)
        silent = self._peers.poll(crew.step)
        if crew.hangs:
            outcome = self._hang_of_all_nodes(crew.hangs)
        if fault := silent or self._unless_echo(outcome):
            self._announce(fault, crew)
        announced = self._peers.announced()
        return announced and self._face(*announced)

    def _hang_of_all_nodes(self, own: list[Fault]) -> Fault | None:
        """Every rank waits for the one that hangs, so all nodes' must be compared."""
        if self.get_worker_group().group_world_size == 1 or own[0].cause == "froze":
            return first_cause(own)
        hangs = self._peers.compare_hangs(own)
        return first_cause(hangs) if hangs else None

    def _unless_echo(self, fault: Fault | None) -> Fault | None:
        """Hold back a fault that looks like the effect of another, to give that time to show."""
        if fault is None or not fault.is_echo:
            return fault
        self._echo_since = self._echo_since or time.monotonic()
        # It may be the echo of a node that is gone, which only its silence shows.
        is_alone = self.get_worker_group().group_world_size == 1
        wait_s = _ECHO_WAIT_S + (0 if is_alone else self._post.recovery.node_timeout_s)
        return fault if time.monotonic() - self._echo_since > wait_s else None

    def _announce(self, fault: Fault, crew: Crew) -> None:
        """Tell all nodes. The one whose fault is the round's first records it."""
        post = self._post
        is_out_of_memory = fault.kind == "killed" and crew.met_memory_killer
        if is_out_of_memory:
            fault = dataclasses.replace(fault, cause="was killed for want of memory")
        stop = reason_to_stop([*post.faults, fault], post.recovery.max_restarts)
        if not self._peers.announce(fault, stop) or fault.kind in ("mistake", "retry"):
            return
        facts = {"rank": fault.rank, "step": fault.step, "host": fault.host or host_name()}
        if is_out_of_memory and fault.step:
            post.folder.record_event("out_of_memory", **facts)
        event = "failed" if fault.kind == "fatal" else "worker_lost"
        post.folder.record_event(event, **facts, cause=fault.cause, stack=fault.stack)

    def _face(self, fault: Fault, stop: str | None) -> Fault:
        """On every node: raise if the fault ends the job, or else say that it goes on."""
        self._post.faults.append(fault)
        if fault.kind == "mistake":
            raise UserError(fault.cause)
        if stop is not None:
            raise RunError(" ".join(filter(None, (stop, fault.headline))) + fault.details)
        details = " events.jsonl has its traceback." if fault.kind == "error" else fault.details
        again = "" if fault.kind == "retry" else " The workers start again."
        logger.warning("%s%s%s", fault.headline, again, details)
        return fault
