"""Calibrate a cluster's links from the output of nccl-tests."""

import math
import re
from pathlib import Path

from paceline.spec.cluster.devices import Cluster, Link
from paceline.spec.cluster.nccl_output import read_results
from paceline.spec.errors import UserError
from paceline.spec.text_files import read_text

_LARGE_BYTES = 1 << 26


def with_measured_link(cluster: Cluster, path: Path) -> Cluster:
    """A test within one NVLink domain sets `node_link`, and a wider one sets `network`."""
    text = read_text(path)
    rows, hosts = read_results(text, path)
    if not rows:
        raise UserError(f"{path} is neither a run folder nor the output of nccl-tests.")
    best = max(rows, key=lambda row: row.bus_gb_per_s)
    if best.size < _LARGE_BYTES or not best.algorithm_gb_per_s:
        raise UserError(f"{path} has no result for a large message. Run the test with -e 2G.")

    # nccl-tests' bus bandwidth is 2(n - 1)/n of the algorithm's in an all-reduce, (n - 1)/n in a
    # gather, scatter or all-to-all, and all of it in a broadcast.
    ratio = best.bus_gb_per_s / best.algorithm_gb_per_s
    passes = 2 if ratio > 1.01 else 1
    ranks = len(hosts) or (round(1 / (1 - ratio / passes)) if ratio / passes < 0.998 else 0)
    if ranks < 2:
        raise UserError(f"{path} does not show two or more ranks. Keep its `# Rank` lines.")
    nodes = len(set(hosts.values())) or math.ceil(ranks / cluster.per_node)
    floor_us = max(min(row.time_us for row in rows), 0.01)
    if nodes == 1 or (cluster.per_domain and ranks <= cluster.per_domain):
        latency = round(floor_us / passes / (ranks - 1), 4)
        link = Link(gb_per_s=best.bus_gb_per_s, latency_us=latency, measured=True)
        return cluster.model_copy(update={"node_link": link})

    within = ranks / nodes
    if re.search(r"all_?to_?all", f"{path.name} {text[:10_000]}", re.IGNORECASE):
        each, links = best.algorithm_gb_per_s * (ranks - within) / ranks, {}
    else:  # its rings ran over all of a node's cards, and through the node at that same rate
        each, through = best.bus_gb_per_s / within, cluster.node_link
        rate = max(best.bus_gb_per_s, through.gb_per_s if through.measured else 0)
        is_limit = best.bus_gb_per_s > 0.7 * through.gb_per_s
        links = {"node_link": through.model_copy(update={"gb_per_s": rate, "measured": True})}
        links = links if is_limit else {}
    latency = round(floor_us / passes / math.log2(nodes), 4)
    links["network"] = Link(gb_per_s=round(each, 4), latency_us=latency, measured=True)
    return cluster.model_copy(update=links)
