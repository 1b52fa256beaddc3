"""Keep a slow node out of the job until it is worth having back."""

import logging
import pickle
import time
from collections.abc import Callable
from functools import partial

from paceline.launch.agent import Node
from paceline.launch.local_workers import Finished, LocalWorkers
from paceline.measure.checkup import wait_until_fit
from paceline.runtime.heartbeat import PATIENCE_S
from paceline.spec.cluster.hosts import host_name

logger = logging.getLogger(__name__)

_UNSEEN_FAULT_WAIT_S = 600.0
_SECOND_WAIT_S = 60.0
_POLL_S = 0.5


def quarantine(node: Node, flops_per_s: float, is_over: Callable[[], bool]) -> None:
    """Wait until this node's devices reach that rate, or for a fixed time at most.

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
            time.sleep(_POLL_S)
    finally:
        workers.kill()
    logger.info("This node asks for a place in the job again.")
    node.folder.record_event("node_returned", host=host_name(), after_s=time.monotonic() - start)
