"""A dependency graph of points in time, for replaying a job with other durations."""

from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike

from paceline.diagnose.arrays import Floats, Ints

_EDGES_PER_BATCH = 1 << 16


class GraphBuilder:
    """Collects the nodes and edges of a `DependencyGraph`."""

    def __init__(self) -> None:
        self.measured: list[Floats] = []
        self.columns: dict[str, list[Ints]] = defaultdict(list)
        self.delays: list[Floats] = []
        self._count = 0

    def nodes(self, measured: Floats) -> Ints:
        """Add nodes and return their ids. A node with no incoming edge keeps its measured time."""
        self.measured.append(measured)
        self._count += len(measured)
        return np.arange(self._count - len(measured), self._count)

    def link(
        self, sources: ArrayLike, targets: ArrayLike, delays: ArrayLike, tags: ArrayLike
    ) -> None:
        """Add edges: each target comes at least `delay` after its source. Tags label the edges."""
        *whole, times = np.broadcast_arrays(*map(np.atleast_1d, (sources, targets, tags, delays)))
        for name, values in zip(("sources", "targets", "tags"), whole, strict=True):
            self.columns[name].append(values.astype(np.int32))
        self.delays.append(np.maximum(times, 0.0))


class DependencyGraph:
    """A DAG with topologically sorted edges. An edge that would close a cycle is dropped."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.measured = np.concatenate(builder.measured)
        sources, targets, tags = (
            np.concatenate(builder.columns.pop(name)) for name in ("sources", "targets", "tags")
        )
        order = _topological_order(self.measured, sources, targets)
        kept = np.flatnonzero(order[sources] < order[targets])  # a cycle is a wrong guess
        kept = kept[order[targets[kept]].argsort(kind="stable")]
        self.sources, self.targets, self.tags = sources[kept], targets[kept], tags[kept]
        self.delays = np.concatenate(builder.delays)[kept]

    def run(self, delays: Floats) -> Floats:
        """Return every node's earliest time, given a delay for each edge."""
        result = self.measured.copy()
        result[self.targets] = -np.inf
        times = result.data.cast("B").cast("d")
        for at in range(0, len(delays), _EDGES_PER_BATCH):
            batch = slice(at, at + _EDGES_PER_BATCH)
            some = (each[batch].tolist() for each in (self.sources, self.targets, delays))
            for source, target, delay in zip(*some, strict=True):
                if (time := times[source] + delay) > times[target]:
                    times[target] = time
        return result

    def critical_path(self, times: Floats, end: int, since: float) -> Ints:
        """Return the edges that determine the time of node `end`, from the latest backwards."""
        binding = np.flatnonzero(times[self.sources] + self.delays >= times[self.targets])
        out = np.full(len(times), -1)
        out[self.targets[binding]] = binding
        edges, sources, moments, path = out.data, self.sources.data, times.data, []
        while (edge := edges[end]) >= 0 and moments[end] > since:
            path.append(edge)
            end = sources[edge]
        return np.array(path, np.int64)


def _topological_order(measured: Floats, sources: Ints, targets: Ints) -> Ints:
    """Number the nodes in topological order (Kahn's). A cycle starts at its earliest node."""
    count = len(measured)
    firsts = np.append(0, np.bincount(sources, minlength=count).cumsum()).data
    onward = targets[sources.argsort(kind="stable")].data
    unmet = np.bincount(targets, minlength=count)
    ready = np.flatnonzero(unmet == 0).tolist()
    earliest = iter(measured.argsort(kind="stable").data)
    result = np.empty(count, np.int64)
    waiting, order = unmet.data, result.data
    for index in range(count):
        if ready:
            node = ready.pop()
        else:
            node = next(each for each in earliest if waiting[each] > 0)
            waiting[node] = 0
        order[node] = index
        for target in onward[firsts[node] : firsts[node + 1]]:
            waiting[target] = left = waiting[target] - 1
            if not left:
                ready.append(target)
    return result
