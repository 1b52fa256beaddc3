"""Two test hosts on one machine: network namespaces joined by a link, and by nothing else.

This needs root and iproute2.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

ADDRESSES = ("10.77.0.1", "10.77.0.2")


@dataclass(frozen=True)
class Hosts:
    names: tuple[str, str]

    def limit_rate(self, rate: str, burst: str = "64kb") -> None:
        """In each direction; `rate` is as `tc` writes it, such as `100mbit`."""
        for name in self.names:
            bucket = f"tbf rate {rate} burst {burst} latency 200ms"
            _run(f"tc -n {name} qdisc replace dev wire root {bucket}")

    def lift_limit(self) -> None:
        for name in self.names:
            _run(f"tc -n {name} qdisc delete dev wire root")

    def bytes_sent(self) -> list[int]:
        """By each host so far, as its interface counts them, headers included."""
        links = (json.loads(_run(f"ip -n {name} -j -s link show wire"))[0] for name in self.names)
        return [link["stats64"]["tx"]["bytes"] for link in links]

    def set_link(self, state: str) -> None:
        """`down` cuts the hosts off from each other without a word to either, and `up` mends it."""
        for name in self.names:
            action = "replace" if state == "down" else "delete"
            _run(
                f"tc -n {name} qdisc {action} dev wire root" + " pfifo limit 0" * (state == "down")
            )

    def start(self, host: int, command: Sequence[str], **options: Any) -> subprocess.Popen[Any]:
        """It is killed with the hosts, if it has not ended by then."""
        return subprocess.Popen(["ip", "netns", "exec", self.names[host], *command], **options)

    def torchrun(self, ranks_each: int, arguments: Sequence[str], timeout_s: float) -> None:
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
        with ExitStack() as cleanup:
            nodes = []
            for number, address in enumerate(ADDRESSES):
                command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
                command += [f"--node-rank={number}", f"--nproc-per-node={ranks_each}"]
                command += [f"--master-addr={ADDRESSES[0]}", f"--local-addr={address}", *arguments]
                nodes.append(cleanup.enter_context(self.start(number, command, env=environment)))
            cleanup.callback(self.stop_everything)
            deadline = time.monotonic() + timeout_s
            for node in nodes:
                if node.wait(deadline - time.monotonic()):
                    raise subprocess.CalledProcessError(node.returncode, node.args)

    def stop_everything(self) -> None:
        for name in self.names:
            for pid in _run(f"ip netns pids {name}").split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)


@contextmanager
def two_hosts() -> Iterator[Hosts]:
    one, two = names = (f"paceline-{os.getpid()}-a", f"paceline-{os.getpid()}-b")
    with ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add wire netns {one} type veth peer name wire netns {two}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev wire")
            _run(f"ip -n {name} link set wire up")
            _run(f"ip -n {name} link set lo up")
        cleanup.callback(Hosts(names).stop_everything)
        yield Hosts(names)


def _run(command: str) -> str:
    return subprocess.check_output(command.split(), text=True)
