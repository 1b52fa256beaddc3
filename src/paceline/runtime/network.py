"""Listen on one interface: loopback for a job on one machine."""

import os
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address

import psutil
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
ON_LOOPBACK = dict.fromkeys(INTERFACE_VARIABLES, "lo0" if sys.platform == "darwin" else "lo")

_ANYWHERE = "192.0.2.1"  # reserved for examples, so it takes the default route


def host_store(
    address: str, port: int, timeout: timedelta, multi_tenant: bool = False
) -> dist.TCPStore:
    """Host a TCPStore. Raises `OSError` if the address is not local, or the port is taken.

    Left to itself, PyTorch's store would listen on every interface.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=multi_tenant,
        master_listen_fd=listener.detach(),
    )


def address_of(host: str) -> str:
    """A host's address as others reach it. On Debian, its own name resolves to loopback."""
    found = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda x: x[0])
    address = str(found[0][4][0])
    if ip_address(address).is_loopback and host not in ("localhost", address):
        return _outward_address() or address
    return address


def own_address_towards(address: str) -> str:
    """The local address that the routing table picks for `address`. Nothing is sent."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def interface_of(address: str) -> dict[str, str]:
    """The variables that bind gloo and NCCL to this address. gloo would use the host's name."""
    if ip_address(address).is_loopback:
        return ON_LOOPBACK
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return dict.fromkeys(INTERFACE_VARIABLES, name)
    return {}


def _outward_address() -> str | None:
    """The address of GLOO_SOCKET_IFNAME, or else of the default route, or of any interface."""
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not ip_address(entry.address).is_loopback
    }
    if named := addresses.get(os.environ.get(INTERFACE_VARIABLES[0], "").partition(",")[0]):
        return str(named)
    with suppress(OSError):
        return own_address_towards(_ANYWHERE)
    return next(iter(addresses.values()), None)
