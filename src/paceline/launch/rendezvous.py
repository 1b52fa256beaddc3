"""Where a job's nodes meet: PyTorch's elastic rendezvous, on a store that one of them hosts."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address

import psutil
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from paceline.launch.ordering import Whereabouts, renumbered
from paceline.spec.errors import RunError, UserError
from paceline.spec.settings import RunSettings

_NAME = "paceline"
_KEEP_ALIVES = 5  # in one timeout


class Rendezvous:
    def __init__(self, settings: RunSettings) -> None:
        self.least, self.most = settings.parallel.node_range
        self._recovery = settings.recovery
        self.is_local = settings.parallel.rendezvous is None
        self._host, self._port = settings.parallel.rendezvous_address or ("127.0.0.1", 0)
        self._server: dist.Store | None = None
        try:
            if "JOB_COMPLETION_INDEX" not in os.environ:  # a pod has no name until it runs
                socket.getaddrinfo(self._host, self._port)
        except (OSError, UnicodeError) as error:
            raise UserError(f"--rendezvous names {self._host}, which is unknown: {error}") from None
        self.address = self.host_address = self._host
        """This node's, as the others can reach it; and the host's, as this one reaches it."""

    @property
    def is_host(self) -> bool:
        return self._server is not None

    @property
    def environment(self) -> dict[str, str]:
        return interface_of(self.address)

    def join(self, is_over: Callable[[], bool]) -> DynamicRendezvousHandler | None:
        """Wait until the store can be reached, or the job `is_over`."""
        recovery, deadline = self._recovery, time.monotonic() + self._recovery.wait_s
        while (store := self._connect()) is None:
            if is_over():
                return None
            if time.monotonic() > deadline:
                raise RunError(
                    f"Nothing answered at {self._host}:{self._port} for {recovery.wait_s:g} s. "
                    "The same command must run on that machine too."
                )
            time.sleep(1)
        timeouts = RendezvousTimeout(
            join=timedelta(seconds=recovery.wait_s),
            last_call=timedelta(seconds=recovery.node_timeout_s / 2),
        )
        handler: _Handler = _Handler.from_backend(
            _NAME,
            store,
            C10dRendezvousBackend(store, _NAME),
            self.least,
            self.most,
            self.address,
            timeouts,
            keep_alive_interval=max(round(recovery.node_timeout_s / _KEEP_ALIVES), 1),
            keep_alive_max_attempt=_KEEP_ALIVES,
        )
        handler.rendezvous = self
        return handler

    def _connect(self) -> dist.Store | None:
        timeout = timedelta(seconds=self._recovery.node_timeout_s)
        with suppress(OSError, dist.DistError):
            if self._server is None and self._is_ours_to_host():
                self._server = dist.TCPStore(
                    self._host, self._port, is_master=True, timeout=timeout, wait_for_workers=False
                )
                self._port = self._server.port
        with suppress(OSError, dist.DistError):
            # A plain connection first, since the store's client logs pages for each that fails.
            with socket.create_connection((self._host, self._port), timeout=2) as trial:
                self.address, self.host_address = trial.getsockname()[0], trial.getpeername()[0]
            return dist.TCPStore(self._host, self._port, timeout=timeout)
        return None

    def _is_ours_to_host(self) -> bool:
        """Only the machine that has the address can bind it, and only if no other launcher has."""
        family = socket.getaddrinfo(self._host, self._port)[0][0]
        socket.create_server((self._host, self._port), family=family).close()
        return True


class _Handler(DynamicRendezvousHandler):
    """PyTorch's own numbers the nodes by their addresses."""

    rendezvous: Rendezvous

    def next_rendezvous(self) -> RendezvousInfo:
        met, own = super().next_rendezvous(), self.rendezvous
        store = dist.PrefixStore("paceline/order", met.store)
        # On Debian a machine's own name stands for a loopback address, so the others must say.
        if not (is_inward := ip_address(own.host_address).is_loopback):
            store.set("host", own.host_address)
        switches = os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:-1]
        number = renumbered(store, met.rank, met.world_size, Whereabouts(own.is_host, switches))
        if is_inward and store.check(["host"]):
            own.address = store.get("host").decode()
        first = RendezvousStoreInfo.build(number, store, own.address)
        return RendezvousInfo(met.store, number, met.world_size, first)


def interface_of(address: str) -> dict[str, str]:
    """gloo would go by the host's name, which often stands for the loopback address."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}
