"""The restart loop: for workers on this machine, on Ray, or a run in this very process."""

import logging
from collections.abc import Callable
from dataclasses import replace

from paceline.launch.faults import Fault, reason_to_stop
from paceline.spec.cluster.hosts import host_name
from paceline.spec.errors import RunError, UserError
from paceline.spec.run.folder import RunFolder

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, folder: RunFolder, max_restarts: int | None) -> None:
        self._folder, self._max_restarts, self._faults = folder, max_restarts, list[Fault]()

    def run(self, attempt: Callable[[], Fault | None]) -> None:
        """Repeat `attempt` until it returns no fault. Its faults must have been through `judge`."""
        while fault := attempt():
            self._faults.append(fault)
            if fault.kind == "mistake":
                raise UserError(fault.cause)
            if fault.stop_reason is not None:
                raise RunError(f"{fault.stop_reason} {fault.headline}".lstrip() + fault.details)
            details = " events.jsonl has its traceback." if fault.kind == "error" else fault.details
            again = "" if fault.kind == "retry" else " The workers start again."
            logger.warning("%s%s%s", fault.headline, again, details)

    def judge(self, fault: Fault) -> Fault:
        """Set the fault's `stop_reason`. With several nodes, the one that finds it decides."""
        reason = reason_to_stop([*self._faults, fault], self._max_restarts)
        return replace(fault, stop_reason=reason)

    def record(self, fault: Fault, is_out_of_memory: bool = False) -> None:
        """Record a fault's events, if the run folder is on this machine."""
        if fault.kind in ("mistake", "retry") or not self._folder.path.is_dir():
            return
        fields = {"rank": fault.rank, "step": fault.step, "host": fault.host or host_name()}
        if is_out_of_memory and fault.step:
            self._folder.record_event("out_of_memory", **fields)
        event = "failed" if fault.kind == "fatal" else "worker_lost"
        self._folder.record_event(event, **fields, cause=fault.cause, stack=fault.stack)
