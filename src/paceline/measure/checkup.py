"""Short probes of each rank's device and of the links between them."""

import statistics
import time
from collections.abc import Mapping

import torch
import torch.distributed as dist

from paceline.health.node_report import node_report
from paceline.health.probes import Kind, Pair, ProbeResults, rounds
from paceline.kernels.matmul import matmul
from paceline.runtime.backend import DTYPES, backend_of
from paceline.runtime.heartbeat import PATIENCE_S, Heartbeat
from paceline.runtime.world import World

_PROBE_S, _TRIES = 0.1, 3
_FIT_PROBES, _BETWEEN_PROBES_S = 5, 1.0


def run_probes(world: World, payloads: Mapping[Kind, int] | None, stages: int = 1) -> ProbeResults:
    """Probe every rank's device, and the links unless `payloads` is None. It is a collective.

    `payloads` overrides the bytes to send over each kind of link.
    """
    start = time.perf_counter()
    world.gather(None)  # start together
    rate, seconds = compute_rate(world.device), {}
    backend = backend_of(world.device)
    report = node_report(backend.uuid)  # while the device is still warm
    for pairs in rounds(world.size, world.node_size, stages) if payloads is not None else ():
        world.gather(None)
        if pair := next((each for each in pairs if world.rank in each[1:]), None):
            size = (payloads or {}).get(pair.kind, 1 << (25 if backend.kind == "gpu" else 19))
            seconds[pair] = _one_way_s(world, pair, size)
    rates, reports, tested = zip(*world.gather((rate, report, seconds)), strict=True)
    link_s = {pair: tested[pair.first][pair] for each in tested for pair in each}
    return ProbeResults(list(rates), list(reports), link_s, time.perf_counter() - start)


def compute_rate(device: torch.device) -> float:
    """Matmul FLOP/s. It is the mean over the probe, since a median would miss a shared core."""
    size = 512 if backend_of(device).kind == "cpu" else 4096
    x = torch.empty(size, size, dtype=DTYPES[backend_of(device).fastest_precision], device=device)
    x.uniform_(generator=torch.Generator(device).manual_seed(0))
    matmul(x, x.T)
    backend_of(device).synchronize()
    start, count = time.perf_counter(), 0
    while (taken := time.perf_counter() - start) < _PROBE_S:
        for _ in range(1 if backend_of(device).kind == "cpu" else 16):
            matmul(x, x.T)
            count += 1
        backend_of(device).synchronize()
    return 2 * size**3 * count / taken


def wait_until_fit(flops_per_s: float, world: World, heartbeat: Heartbeat) -> None:
    """Probe a quarantined node until the median of its recent rates reaches `flops_per_s`."""
    rates: list[float] = []
    while len(rates) < _FIT_PROBES or statistics.median(rates) < flops_per_s:
        heartbeat.expect(0, PATIENCE_S)
        until = time.monotonic() + _BETWEEN_PROBES_S
        while time.monotonic() < until:  # a GPU may throttle only under load
            compute_rate(world.device)
        rates = [*rates, compute_rate(world.device)][-_FIT_PROBES:]


def _one_way_s(world: World, pair: Pair, size: int) -> float:
    """Half of the quickest round trip, as the pair's first rank times it."""
    is_first = world.rank == pair.first
    peer = pair.second if is_first else pair.first
    payload, times = torch.zeros(size, dtype=torch.uint8, device=world.device), []
    for _ in range(_TRIES):
        start = time.perf_counter()
        for operation in (dist.isend, dist.irecv) if is_first else (dist.irecv, dist.isend):
            for work in dist.batch_isend_irecv([dist.P2POp(operation, payload, peer)]):
                work.wait()
        backend_of(world.device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times) / 2
