"""A node's agent for PyTorch's elastic launcher: rendezvous, start workers, and monitor them.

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
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousHandler

from paceline.launch.fork_server import ForkServer
from paceline.launch.local_workers import Finished, LocalWorkers, Paused
from paceline.launch.peers import Peers
from paceline.launch.rendezvous import Rendezvous
from paceline.launch.supervisor import Fault, Supervisor, root_cause
from paceline.runtime import compat, secret, signals
from paceline.spec.cluster.hosts import host_name
from paceline.spec.errors import Quarantined, Stopped
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import LEAST_HANG_TIMEOUT_S, RecoverySettings

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_ROOT_CAUSE_WAIT_S = 1.5  # how long a secondary fault waits for its root cause to show


@dataclasses.dataclass
class Node:
    """What a node's launcher keeps from one agent to the next."""

    work: bytes
    size: int
    """The number of its workers."""
    fork_server: ForkServer
    rendezvous: Rendezvous
    folder: RunFolder
    recovery: RecoverySettings
    supervisor: Supervisor
    stop: signals.StopRequest = dataclasses.field(default_factory=signals.StopRequest)
    workers: LocalWorkers | None = None
    times_quarantined: int = 0


@dataclasses.dataclass
class _Failed(Exception):
    fault: Fault


class Agent(SimpleElasticAgent):
    """The agent for one attempt. PyTorch's `run` calls the four methods after `attempt`."""

    _peers: Peers

    def __init__(self, node: Node, handler: RendezvousHandler) -> None:
        spec = WorkerSpec(
            "worker",
            node.size,
            handler,
            entrypoint="paceline",
            max_restarts=1 << 30,  # after a pause; the supervisor restarts after a fault
            monitor_interval=_POLL_S,
        )
        super().__init__(spec, exit_barrier_timeout=node.recovery.node_timeout_s)
        self._node = node
        self._secondary_since: float | None = None
        self._spares: int | None = None

    def attempt(self) -> Fault | None:
        """Run the workers until they are done, or return the fault that has ended them all."""
        try:
            if self.run() is None:  # a spare, when the job has ended
                raise RendezvousClosedError
        except _Failed as failed:
            return failed.fault
        return None

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        node, group, rendezvous = self._node, worker_group, self._node.rendezvous
        assert group.store and group.group_rank is not None and group.group_world_size
        host = "" if rendezvous.is_local else f"{host_name()} ({rendezvous.address})"
        place = (group.group_rank, group.group_world_size, node.size, host)
        self._peers = Peers(group.store, *place, node.recovery.node_timeout_s)
        shared = {
            secret.VARIABLE: rendezvous.secret,
            "MASTER_ADDR": str(group.master_addr),
            "MASTER_PORT": str(group.master_port),
            "WORLD_SIZE": str(group.workers[0].world_size),
            "LOCAL_WORLD_SIZE": str(node.size),
        }
        environments = {
            each.global_rank: shared
            | {"RANK": str(each.global_rank), "LOCAL_RANK": str(each.local_rank)}
            for each in group.workers
        }
        silence_s = node.recovery.hang_timeout_s or LEAST_HANG_TIMEOUT_S
        with self._peers.beating():  # the first fork waits for the fork server's imports
            node.workers = LocalWorkers(node.fork_server, node.work, environments, silence_s, host)
        self._secondary_since = None
        return dict(enumerate(node.workers.pids))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        self._count_spares(worker_group)
        outcome = self._poll()
        if isinstance(outcome, Finished):
            ranks = (worker.global_rank for worker in worker_group.workers)
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(ranks))
        return RunResult(WorkerState.FAILED if outcome else WorkerState.HEALTHY)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        if worker_group.state == WorkerState.HEALTHY and self._node.workers:
            logger.info("A node is waiting to join. The workers save, and start again with it.")
            while self._poll() is None:
                # Again and again, as they may still be starting.
                self._node.workers.send(signals.PAUSE)
                time.sleep(_POLL_S)
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        node = self._node
        if node.workers:
            node.workers.kill()
        node.workers = None

    def _count_spares(self, group: WorkerGroup) -> None:
        """Record the number of spare nodes, which rank 0 reads before it excludes a node."""
        count = compat.spare_nodes(group.spec.rdzv_handler)
        if group.group_rank == 0 and not self._node.rendezvous.is_local and count != self._spares:
            self._node.folder.record_event("spares", nodes=count)
            self._spares = count

    def _poll(self) -> Finished | Paused | None:
        """Poll the workers. Return None while they run, and raise if they must end."""
        node, workers = self._node, self._node.workers
        assert workers is not None
        outcome = workers.poll()
        if node.stop.cause:
            if workers.step == 0:  # there is nothing to save yet
                raise Stopped(node.stop.cause)
            workers.send(signals.PAUSE)
        if isinstance(outcome, Paused) and (cause := node.stop.cause or outcome.cause):
            raise Stopped(cause, outcome.message)
        if isinstance(outcome, Paused | Finished):
            self._peers.mark_done()
            if isinstance(outcome, Paused) and outcome.needed_flops_per_s is not None:
                raise Quarantined(outcome.needed_flops_per_s)
            return outcome
        if outcome and node.stop.cause:
            raise Stopped(node.stop.cause)
        silent = self._peers.poll(workers.step)
        if workers.hangs:
            outcome = self._hang_of_all_nodes(workers.hangs)
        if fault := silent or self._unless_secondary(outcome):
            self._announce(fault, workers)
        if announced := self._peers.announced():
            raise _Failed(announced)
        return None

    def _hang_of_all_nodes(self, own: list[Fault]) -> Fault | None:
        """Find the rank that hangs. All others wait for it, so all nodes' hangs are compared."""
        if self.get_worker_group().group_world_size == 1 or own[0].cause == "froze":
            return root_cause(own)
        hangs = self._peers.compare_hangs(own)
        return root_cause(hangs) if hangs else None

    def _unless_secondary(self, fault: Fault | None) -> Fault | None:
        """Hold back a fault that looks like the effect of another, to give that time to show."""
        if fault is None or not fault.is_secondary:
            return fault
        self._secondary_since = self._secondary_since or time.monotonic()
        # It may be the effect of a node that is gone, which only its silence shows.
        is_alone = self.get_worker_group().group_world_size == 1
        wait_s = _ROOT_CAUSE_WAIT_S + (0 if is_alone else self._node.recovery.node_timeout_s)
        return fault if time.monotonic() - self._secondary_since > wait_s else None

    def _announce(self, fault: Fault, workers: LocalWorkers) -> None:
        """Report a fault to all nodes. Only the round's first fault is recorded."""
        node = self._node
        is_out_of_memory = fault.kind == "killed" and workers.was_oom_killed
        if is_out_of_memory:
            fault = dataclasses.replace(fault, cause="was killed for want of memory")
        if self._peers.announce(node.supervisor.judge(fault)):
            node.supervisor.record(fault, is_out_of_memory)
