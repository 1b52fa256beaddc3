import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.model.slices import TensorSlice
from paceline.parallel.reshard import Resharder
from paceline.spec.model.params import ParamSpec

PARAMS = [ParamSpec("a", (5, 4), "matrix"), ParamSpec("b", (7,), "norm")]
VALUES = {"a": torch.arange(20.0).view(5, 4), "b": 100 + torch.arange(7.0)}


@st.composite
def shardings(draw, ranks):
    """Each tensor is cut into a grid, and each cell is on one rank or on several."""
    held = [[] for _ in range(ranks)]
    for param in PARAMS:
        cuts = [sorted({0, n} | draw(st.sets(st.integers(0, n), max_size=2))) for n in param.shape]
        spans = [itertools.starmap(range, itertools.pairwise(each)) for each in cuts]
        for region in itertools.product(*spans):
            for rank in draw(st.sets(st.integers(0, ranks - 1), min_size=1)):
                held[rank].append(TensorSlice(param, region))
    return [draw(st.permutations(each)) for each in held]


@given(st.data(), st.integers(1, 4), st.sampled_from([1, 1000]))
def test_every_target_gets_its_values_from_any_sharding(data, ranks, bucket):
    sources, targets = data.draw(shardings(ranks)), data.draw(shardings(ranks))
    barrier, sent = threading.Barrier(ranks, timeout=10), {}

    def receive(rank):
        def all_to_all(arrived, flat, arriving_sizes, sizes):
            sent[rank] = flat.split(sizes)
            barrier.wait()
            assert [len(sent[peer][rank]) for peer in range(ranks)] == arriving_sizes
            arrived.copy_(torch.cat([sent[peer][rank] for peer in range(ranks)]))
            barrier.wait()

        into = [torch.full(each.shape, torch.nan) for each in targets[rank]]
        own = [VALUES[each.name][each.index] for each in sources[rank]]
        Resharder(sources, targets, rank, bucket)(own, into, torch.empty(0), all_to_all)
        return into

    with ThreadPoolExecutor(ranks) as pool:
        for slices, found in zip(targets, pool.map(receive, range(ranks)), strict=True):
            assert all(x.equal(VALUES[s.name][s.index]) for s, x in zip(slices, found, strict=True))
