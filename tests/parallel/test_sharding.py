"""Prefetching, and ZeRO++ on two nodes of two ranks."""

import threading

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from paceline.model.decoder import Block
from paceline.parallel.compression import (
    BLOCK,
    QuantizedGather,
    QuantizedReduce,
    dequantize,
    quantize,
)
from paceline.parallel.mesh import Mesh
from paceline.spec.cluster.layout import Layout
from tests.support import oracle
from tests.support.examples import unequal_documents
from tests.support.ranks import on_ranks
from tests.support.training import ALONE, Rank, Setup


@given(st.integers(1, 300), st.sampled_from([4, 8]), st.floats(-20, 20))
def test_rounding_errs_by_half_a_level_of_the_block_at_most(count, bits, exponent):
    values = torch.randn(3, count, generator=torch.Generator().manual_seed(count)) * 10**exponent
    values[0] = 0
    packed = quantize(values, bits)
    assert packed.shape == (3, -(-count // BLOCK), BLOCK * bits // 8 + 2)
    errors = (dequantize(packed, bits, count) - values).abs()
    for error, block in zip(errors.split(BLOCK, 1), values.split(BLOCK, 1), strict=True):
        assert (error.amax(1) <= 0.51 * block.abs().amax(1) / (2 ** (bits - 1) - 1)).all()


@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
def test_rounding_does_not_hide_a_value_that_is_not_finite(fault):
    assert not dequantize(quantize(torch.tensor([1, fault]), 4), 4, 2).isfinite().all()


def collectives(world):
    mesh, everyone = Mesh(Layout(fsdp=4), world), dist.group.WORLD
    hops, mine = (mesh.neighbours(2), mesh.neighbours(2, 2)), contribution(world.rank)
    gathered, sums = torch.empty(4 * 1000), [torch.empty(250) for _ in range(2)]
    QuantizedGather(*hops)(gathered, mine, everyone)
    for bits, into in zip((8, 4), sums, strict=True):
        QuantizedReduce(*hops, bits)(into, mine, everyone, dist.ReduceOp.SUM)
    return gathered, *sums


def contribution(rank):
    return torch.randn(1000, generator=torch.Generator().manual_seed(rank))


def test_two_hops_put_every_value_in_its_place():
    gathered, int8, int4 = zip(*on_ranks(4, collectives), strict=True)
    given = torch.stack([contribution(rank) for rank in range(4)])
    assert all(each.equal(gathered[0]) for each in gathered)
    assert 0 < oracle.error(gathered[0], given.flatten()) < 0.01
    assert (
        oracle.error(torch.cat(int8), given.sum(0))
        < 0.01
        < oracle.error(torch.cat(int4), given.sum(0))
        < 0.1
    )


def gradients_of_each(world, setups):
    return [Rank(world, setup).gradients(unequal_documents())[2] for setup in setups]


@pytest.mark.slow
def test_each_lossy_switch_stays_near_the_exact_gradients(tiny):
    switches = [{"quantize_weights": True}, {"gradient_bits": 8}, {"gradient_bits": 4}]
    switches += [{"quantize_weights": True, "secondary_shards": True}]
    switches += [{"layout": "dp=2,fsdp=2", "gradient_bits": 8}]
    setups = [Setup(tiny(), parallel=each) for each in switches]
    exact, *_ = gradients_of_each(ALONE, [Setup(tiny())])
    results = on_ranks(4, gradients_of_each, setups, node_size=2)[0]
    for gradients, limit in zip(results, (0.05, 0.01, 0.12, 0.05, 0.01), strict=True):
        whole = [torch.cat([each[name].flatten() for name in exact]) for each in (gradients, exact)]
        assert 1e-4 < oracle.error(*whole) < limit
    oracle.assert_equal(results[3], results[0])  # the secondary shards lose nothing more


def with_late_secondary_shards(world, setup, honour_events):
    """Make the CPU behave as a GPU does, where the copy is queued and fills its buffer later.

    An event stands for the copies queued before it, and waiting for it lets them finish.
    """
    queued, copy = [], FSDPParam.to_sharded_post_forward

    def late_copy(self):
        copy(self)
        buffer = self._sharded_post_forward_param_data
        values = buffer.clone()
        buffer.fill_(torch.nan)
        queued.append(threading.Timer(0.3, buffer.copy_, [values]))
        queued[-1].start()

    def record(event, stream=None):
        event.copies = list(queued)

    def wait_event(stream, event):
        for timer in getattr(event, "copies", []) * honour_events:
            timer.join()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FSDPParam, "to_sharded_post_forward", late_copy)
        patch.setattr(torch.cpu.Event, "record", record)
        patch.setattr(torch.cpu.Stream, "wait_event", wait_event)
        patch.setattr("paceline.parallel.sharding.gather_in_background", lambda _: None)
        gradients = Rank(world, setup).gradients(unequal_documents())[2]
    assert queued
    return gradients


def with_and_without_events(world, setup):
    return [with_late_secondary_shards(world, setup, honour) for honour in (True, False)]


@pytest.mark.slow
def test_a_prefetched_gather_waits_until_the_secondary_shards_are_filled(tiny):
    setup = Setup(tiny(), budget=999, parallel={"secondary_shards": True, "prefetch": 2})
    ordered, racing = on_ranks(4, with_and_without_events, setup, node_size=2)[0]
    oracle.assert_equal(ordered, gradients_of_each(ALONE, [Setup(tiny())])[0])
    assert any(each.isnan().any() for each in racing.values()), "the poison must be able to show"


def order_of_work(world, setup):
    """`g2` is the start of block 2's gather, `f2` of its forward and `b2` of its backward pass."""
    log, unshard, forward = [], FSDPParamGroup.unshard, Block.forward

    def number(block):
        return block.mlp_norm.slices["weight"][0].name.split(".")[2]

    def logged_unshard(self, *arguments):
        if isinstance(self.modules[0], Block) and not (
            self._all_gather_result or self.is_unsharded
        ):
            log.append(f"g{number(self.modules[0])}")
        unshard(self, *arguments)

    def logged_forward(self, *inputs):
        log.append(f"f{number(self)}")
        y, residual = forward(self, *inputs)
        y.grad_fn.register_prehook(lambda _: log.append(f"b{number(self)}"))
        return y, residual

    FSDPParamGroup.unshard, Block.forward = logged_unshard, logged_forward
    Rank(world, setup).gradients(unequal_documents())
    return " ".join(log)


@pytest.mark.parametrize(
    ("depth", "expected"),
    [
        (1, "g0 g1 f0 g2 f1 g3 f2 f3 g3 g2 b3 g1 b2 g0 b1 b0"),
        (2, "g0 g1 g2 f0 g3 f1 f2 f3 g3 g2 g1 b3 g0 b2 b1 b0"),
    ],
)
def test_gathers_run_ahead_of_the_layers_by_the_set_depth(tiny, depth, expected):
    setup = Setup(tiny(tie_word_embeddings=True), budget=999, parallel={"prefetch": depth})
    assert on_ranks(2, order_of_work, setup) == [expected] * 2
