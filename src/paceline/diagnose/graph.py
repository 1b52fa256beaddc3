"""Instants, each of which comes as soon as those that it waits for allow."""

from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike

from paceline.diagnose.arrays import Floats, Ints

_EDGES_AT_ONCE = 1 << 16


class Sketch:
    """A graph in the making."""

    def __init__(self) -> None:
        self.measured: list[Floats] = []
        self.columns: dict[str, list[Ints]] = defaultdict(list)
        self.delays: list[Floats] = []
        self._count = 0

    def nodes(self, measured: Floats) -> Ints:
        """A node that waits for nothing keeps the time at which it was measured."""
        self.measured.append(measured)
        self._count += len(measured)
        return np.arange(self._count - len(measured), self._count)

    def link(
        self, sources: ArrayLike, targets: ArrayLike, delays: ArrayLike, tags: ArrayLike
    ) -> None:
        """Each target comes no sooner than so long after its source. The tags are the caller's."""
        *whole, times = np.broadcast_arrays(*map(np.atleast_1d, (sources, targets, tags, delays)))
        for name, values in zip(("sources", "targets", "tags"), whole, strict=True):
            self.columns[name].append(values.astype(np.int32))
        self.delays.append(np.maximum(times, 0.0))


class Graph:
    def __init__(self, sketch: Sketch) -> None:
        """An edge that would close a cycle is left out, as it can only be a wrong guess."""
        self.measured = np.concatenate(sketch.measured)
        sources, targets, tags = (
            np.concatenate(sketch.columns.pop(name)) for name in ("sources", "targets", "tags")
        )
        places = _places(self.measured, sources, targets)
        kept = np.flatnonzero(places[sources] < places[targets])
        kept = kept[places[targets[kept]].argsort(kind="stable")]
        self.sources, self.targets, self.tags = sources[kept], targets[kept], tags[kept]
        self.delays = np.concatenate(sketch.delays)[kept]

    def run(self, delays: Floats) -> Floats:
        """Every node's time, if the edges took these."""
        result = self.measured.copy()
        result[self.targets] = -np.inf
        times = result.data.cast("B").cast("d")
        for at in range(0, len(delays), _EDGES_AT_ONCE):
            some = (
                x[at : at + _EDGES_AT_ONCE].tolist() for x in (self.sources, self.targets, delays)
            )
            for source, target, delay in zip(*some, strict=True):
                if (time := times[source] + delay) > times[target]:
                    times[target] = time
        return result

    def critical_path(self, times: Floats, end: int, since: float) -> Ints:
        """The edges that set the time of the node `end`, from the latest back."""
        binding = np.flatnonzero(times[self.sources] + self.delays >= times[self.targets])
        into = np.full(len(times), -1)
        into[self.targets[binding]] = binding
        edges, sources, moments, path = into.data, self.sources.data, times.data, []
        while (edge := edges[end]) >= 0 and moments[end] > since:
            path.append(edge)
            end = sources[edge]
        return np.array(path, np.int64)


def _places(measured: Floats, sources: Ints, targets: Ints) -> Ints:
    """In an order that has sources first (Kahn's). In a cycle, the earliest measured goes first."""
    count = len(measured)
    firsts = np.append(0, np.bincount(sources, minlength=count).cumsum()).data
    onward = targets[sources.argsort(kind="stable")].data
    unmet = np.bincount(targets, minlength=count)
    ready = np.flatnonzero(unmet == 0).tolist()
    earliest = iter(measured.argsort(kind="stable").data)
    result = np.empty(count, np.int64)
    waiting, places = unmet.data, result.data
    for place in range(count):
        if ready:
            node = ready.pop()
        else:
            node = next(each for each in earliest if waiting[each] > 0)
            waiting[node] = 0
        places[node] = place
        for target in onward[firsts[node] : firsts[node + 1]]:
            waiting[target] = left = waiting[target] - 1
            if not left:
                ready.append(target)
    return result
