"""Measure the devices of a job and the links between them. All ranks work at once, as in a run."""

import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from paceline.health.probes import ProbeResults
from paceline.measure import rates
from paceline.measure.checkup import run_probes
from paceline.measure.dummy_model import DummyModel
from paceline.measure.local_cluster import local_cluster
from paceline.model.causal_lm import ModelArgs
from paceline.parallel.mesh import Mesh
from paceline.planner import catalogue
from paceline.planner.catalogue.clusters import datasheet_flops
from paceline.planner.cost.cost_model import CostModel
from paceline.planner.cost.operators import operators
from paceline.planner.cost.placement import all_layers
from paceline.planner.workload import Examples, RankWork, paceline_workload
from paceline.runtime.backend import DTYPES, backend_of
from paceline.runtime.heartbeat import Heartbeat
from paceline.runtime.world import World
from paceline.spec.cluster.devices import Cluster, Link
from paceline.spec.cluster.layout import Layout
from paceline.spec.families import read_spec
from paceline.spec.settings.run_file import load_settings

logger = logging.getLogger(__name__)

_ROUNDS, _SECONDS = 3, 0.5
_TINY = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
}


def measure_cluster(world: World, heartbeat: Heartbeat) -> Cluster:
    cluster = world.first(lambda: local_cluster(world.size, world.node_size))
    measured: dict[str, Any] = {"device": cluster.device.model_copy(update=_device(world, cluster))}
    mesh, nodes = Mesh(Layout(dp=world.size), world), world.size // world.node_size
    if world.node_size > 1:
        measured["node_link"] = _link(world, mesh.neighbours(world.node_size))
    if nodes > 1:
        measured["network"] = _link(world, mesh.neighbours(nodes, world.node_size))
    faults = ProbeResults.best_of([run_probes(world, {}) for _ in range(5)]).faults(world.node_size)
    for _, words in faults if world.rank == 0 else ():
        logger.warning("%s", words)
    measured["bad_nodes"] = sorted({host for hosts, _ in faults for host in hosts}) or None
    return cluster.model_copy(update=measured)


def _device(world: World, cluster: Cluster) -> dict[str, float]:
    device, constants = world.device, catalogue.fitted().time
    precision = backend_of(device).fastest_precision
    best = _best_rates(
        world,
        fp32=lambda: rates.matmul_rate(device, torch.float32, 2 * _SECONDS),
        bf16=lambda: rates.matmul_rate(device, torch.bfloat16, _SECONDS),
        attention=lambda: rates.attention_rate(
            device, DTYPES[precision], constants.softmax_flops, _SECONDS
        ),
        memory=lambda: rates.memory_rate(device, _SECONDS / 2),
        launches=lambda: 1 / _launch_s(device, cluster),
    )
    matmuls = {name: best[name] for name in ("fp32", "bf16")}
    values = {
        "attention_share": best["attention"] / matmuls[precision],
        "memory_gb_per_s": best["memory"] / 1e9 / constants.bandwidth_share,
        "launch_us": 1e6 / best["launches"],
    }
    # Noise must never make `auto` choose bf16.
    if backend_of(device).kind == "cpu" and precision == "fp32":
        matmuls["bf16"] = min(matmuls["bf16"], 0.95 * matmuls["fp32"])
    if peak := datasheet_flops(cluster.device.name, precision):
        values["sustained"] = matmuls[precision] / peak
    else:
        values |= {"sustained": 1} | {f"{name}_tflops": r / 1e12 for name, r in matmuls.items()}
    return {name: float(f"{value:.4g}") for name, value in values.items()}


def _best_rates(world: World, **measures: Callable[[], float]) -> dict[str, float]:
    """The median rank's rate in its best round, since interference only ever lowers a rate."""
    best = dict.fromkeys(measures, 0.0)
    for name, measure in [*measures.items()] * _ROUNDS:
        world.gather(None)  # start together
        best[name] = max(best[name], statistics.median(world.gather(measure())))
    return best


def _launch_s(device: torch.device, cluster: Cluster) -> float:
    """The host's time per launch, from a model so small that it does nothing but launch."""
    spec = read_spec(_TINY)
    settings = load_settings(None, {"training.precision": "fp32"})
    dummy = DummyModel(ModelArgs(spec, torch.float32), 4, device)
    model = CostModel(paceline_workload(settings, spec, Examples.uniform(1, 4)), cluster)
    launches = sum(
        count * model.roofline.launches(kernel)
        for layer, count in all_layers(model.workload)
        for operator in operators(model.workload, layer, RankWork(4))
        for kernel in operator.kernels
    )
    return rates.time_s(lambda: dummy.loss().backward(), device, _SECONDS / 2) / launches


def _link(world: World, group: dist.ProcessGroup) -> Link:
    def all_reduce_s(values: int) -> float:
        tensor, times = torch.zeros(values, device=world.device), []
        for _ in range(9):  # a fixed count, since all ranks must make the same calls
            start = time.perf_counter()
            dist.all_reduce(tensor, group=group)
            backend_of(world.device).synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(world.gather(statistics.median(times[1:])))

    hops = 2 * (group.size() - 1)
    values = 1 << (22 if backend_of(world.device).kind == "cpu" else 27)
    small, large = all_reduce_s(1), all_reduce_s(values)
    gb_per_s = 4 * values * hops / group.size() / max(large - small, large / 2) / 1e9
    return Link(gb_per_s=round(gb_per_s, 4), latency_us=round(small / hops * 1e6, 2), measured=True)
