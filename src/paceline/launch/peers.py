"""Messages between the launchers of one round: their heartbeats, and the first fault."""

import dataclasses
import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch.distributed as dist

from paceline.launch.supervisor import Fault

_INTERVAL_S = 0.5
_FAULT_QUESTIONS_PER_S = 400  # of all nodes together, until each asks once in an interval
_FAULT, _HANGS = "paceline/fault", "paceline/hangs"


class Peers:
    """Each node watches the next, so that the store's load grows only as the nodes do."""

    def __init__(
        self, store: dist.Store, node: int, nodes: int, node_size: int, host: str, timeout_s: float
    ) -> None:
        self._store, self._node, self._next = store, node, (node + 1) % nodes
        self._node_size, self._timeout_s = node_size, timeout_s
        self._beats, self._heard, self._polled = 0, time.monotonic(), float("-inf")
        self._ask_every_s = min(nodes / _FAULT_QUESTIONS_PER_S, _INTERVAL_S)
        self._ask_at, self._nodes = float("-inf"), nodes
        self._hung_since: float | None = None
        self._hangs: list[Fault] = []
        self._turn = 0
        store.set(f"paceline/host/{node}", host)

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Send heartbeats from a thread during a long call, in which this node cannot `poll`."""
        is_over = threading.Event()

        def beat() -> None:
            with suppress(dist.DistError):  # the next poll meets it too
                while not is_over.wait(_INTERVAL_S):
                    self._beat()

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def poll(self, step: int) -> Fault | None:
        """Send a heartbeat. Return a fault to `announce` if the next node has gone silent."""
        now = time.monotonic()
        if self._next == self._node or now - self._polled < _INTERVAL_S:
            return None
        self._polled = now
        self._beat()
        if (beats := self._store.add(f"paceline/beats/{self._next}", 0)) != self._beats:
            self._beats, self._heard = beats, now
        is_silent = now - self._heard >= self._timeout_s
        if not is_silent or self._store.check([f"paceline/done/{self._next}"]):
            return None
        key = f"paceline/host/{self._next}"
        host = self._store.get(key).decode() if self._store.check([key]) else ""
        rank = self._next * self._node_size
        return Fault("unreachable", "was lost with its node", rank, step, host)

    def compare_hangs(self, own: Sequence[Fault]) -> list[Fault]:
        """Report this node's hangs. Return all nodes', once all have reported or time is up."""
        if self._hung_since is None:
            self._hung_since = time.monotonic()
            report = json.dumps([*map(dataclasses.asdict, own)])
            self._store.append(_HANGS, f"{report}\n")  # type: ignore[attr-defined]
            self._turn = self._store.add(f"{_HANGS}/count", 1)
        # Reading is left to the first node and the last, so that the load stays small.
        is_late = time.monotonic() - self._hung_since > self._timeout_s * min(self._turn, 3)
        if not self._hangs and (self._turn == self._nodes or is_late):
            reports = map(json.loads, self._store.get(_HANGS).splitlines())
            self._hangs = [Fault(**each) for report in reports for each in report]
        return self._hangs

    def mark_done(self) -> None:
        """Mark this node as done, so that its silence is no longer a fault."""
        self._store.set(f"paceline/done/{self._node}", "")

    def announce(self, fault: Fault) -> bool:
        """Report a fault to all nodes. True if it is the round's first."""
        text = json.dumps({"node": self._node, "fault": dataclasses.asdict(fault)})
        self._ask_at = float("-inf")
        return self._store.compare_set(_FAULT, "", text).decode() == text

    def announced(self) -> Fault | None:
        """The round's first fault, if it has had one. A large job's nodes ask less often."""
        if (now := time.monotonic()) < self._ask_at:
            return None
        if not self._store.check([_FAULT]):
            self._ask_at = now + self._ask_every_s
            return None
        return Fault(**json.loads(self._store.get(_FAULT))["fault"])

    def _beat(self) -> None:
        self._store.add(f"paceline/beats/{self._node}", 1)
