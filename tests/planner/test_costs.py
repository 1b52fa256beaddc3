import dataclasses

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from paceline.data.loading.partition import partition
from paceline.planner import catalogue
from paceline.planner.cost.cost_model import CostModel
from paceline.planner.cost.memory import peak_memory, saved_activations
from paceline.planner.cost.operators import operators
from paceline.planner.cost.pipeline_time import _simulate, balanced_time, pipeline_time
from paceline.planner.cost.step_time import pipeline_of, step_parts, step_time
from paceline.planner.cost.weights import count_parameters
from paceline.planner.pipeline.schedules import make_schedule
from paceline.planner.pipeline.simulator import StageTimes, simulate
from paceline.planner.workload import Examples, RankWork, Strategy, micro_batches
from paceline.spec.cluster.layout import Layout
from paceline.spec.model.feed_forward import MlpSpec
from paceline.spec.model.layers import LayerSpec
from paceline.spec.model.mixers import AttentionSpec
from tests.support.planning import costs

MODEL = costs(batch=96)
PIPELINES = st.builds(
    Strategy,
    st.builds(Layout, fsdp=st.integers(1, 12), tp=st.sampled_from([1, 4]), pp=st.integers(1, 8)),
    st.sampled_from([4096, 8192, 32768]),
    st.sampled_from(["interleaved", "zero_bubble"]),
    st.integers(1, 4),
    st.just("none"),
    st.just(3),
)


def as_megatron(model, **changes):
    changes["framework"] = catalogue.framework("megatron")
    return CostModel(dataclasses.replace(model.workload, **changes), model.cluster)


@pytest.mark.parametrize(
    ("stage", "each"), [(0, 18), (1, 6 + 12 / 8), (2, 2 + 16 / 8), (3, 18 / 8)]
)
def test_each_zero_stage_shards_what_the_paper_says(stage, each):
    memory = peak_memory(as_megatron(MODEL), Strategy(Layout(fsdp=8), 4096, zero_stage=stage))
    state = memory.weights + memory.gradients + memory.optimizer
    assert state / count_parameters(MODEL.workload.spec) == pytest.approx(each, rel=1e-5)


@pytest.mark.parametrize(("tp", "splits_tokens"), [(1, False), (8, False), (8, True)])
def test_a_gpt_block_saves_what_korthikanti_derives(tp, splits_tokens):
    """arXiv 2205.05198, less the two dropout masks outside attention."""
    block = LayerSpec(AttentionSpec(32, 32, 128), MlpSpec(16384, activation=None))
    spec = dataclasses.replace(MODEL.workload.spec, layers=(block,))
    workload = as_megatron(MODEL, spec=spec, flash_attention=False).workload
    cut = RankWork(4096, tp, sequence_parallel=splits_tokens)
    saved = sum(each.saved_bytes for each in operators(workload, block, cut))
    whole = 8 / (tp if splits_tokens else 1)
    assert saved / 4096**2 == pytest.approx(whole + 24 / tp + 5 * 32 / tp, rel=1e-3)


def test_recomputation_and_lora_trade_as_expected():
    kept = [
        saved_activations(MODEL.workload, RankWork(4096, recompute=r))
        for r in ("none", "selective", "full")
    ]
    times = [
        step_time(MODEL, Strategy(Layout(fsdp=8), 4096, recompute=r))
        for r in ("none", "selective", "full")
    ]
    assert kept == sorted(kept, reverse=True) and times == sorted(times)
    assert times[1] / times[0] < 1.1 < times[2] / times[0] < 4 / 3
    adapted = peak_memory(costs(lora__rank=16), Strategy(Layout(), 4096))
    assert adapted.weights == pytest.approx(2 * 8.03e9 + 6 * 41.9e6, rel=1e-3)
    assert adapted.optimizer == 8 * 41_943_040  # as PEFT counts this model's adapters


def test_zero_plus_plus_cuts_the_traffic_of_a_slow_network():
    slow = MODEL.cluster.network.model_copy(update={"gb_per_s": 0.01})
    model = CostModel(MODEL.workload, MODEL.cluster.model_copy(update={"network": slow}))
    exact = Strategy(Layout(fsdp=96), 4096)
    lossy = exact._replace(quantize_weights=True, secondary_shards=True, gradient_bits=4)
    before, after = (step_parts(model, each)["data traffic"] for each in (exact, lossy))
    assert before / after == pytest.approx((2 + 2 + 4) / (17 / 16 + 4.5 / 8), rel=0.05)
    assert peak_memory(model, lossy).total > peak_memory(model, exact).total


def test_tensor_parallelism_is_dear_across_nodes_but_not_across_a_rack():
    def traffic(cluster, tp):
        model = costs("llama3-70b", cluster)
        return step_parts(model, Strategy(Layout(fsdp=32 // tp, tp=tp), 4096 * tp))[
            "tensor traffic"
        ]

    assert traffic("32xb200", 16) > 1.4 * traffic("32xgb200", 16)
    assert traffic("32xb200", 8) == pytest.approx(traffic("32xgb200", 8))


@given(PIPELINES)
def test_each_bound_is_below_the_next_and_the_parts_add_up(strategy):
    assume(strategy.layout.pp > 1 or strategy.chunks == 1)
    pipeline = pipeline_of(MODEL, strategy)
    quick, simulated = (pipeline_time(MODEL, pipeline, each).seconds for each in (False, True))
    assert balanced_time(MODEL, pipeline) <= quick <= simulated
    assert sum(step_parts(MODEL, strategy).values()) == pytest.approx(step_time(MODEL, strategy))


@given(PIPELINES, st.floats(0, 0.3), st.randoms(use_true_random=False))
def test_a_long_schedule_is_timed_as_if_it_were_simulated_whole(strategy, transfer_s, random):
    pipeline = pipeline_of(MODEL, strategy)
    assume(pipeline.ranks > 1)
    stages = [
        StageTimes(*[1 + random.random() / 5] * 3) for _ in range(pipeline.ranks * pipeline.chunks)
    ]
    schedule = make_schedule(
        pipeline.ranks, pipeline.micro_batches, pipeline.chunks, pipeline.is_split
    )
    whole = simulate(schedule, stages, transfer_s)
    assert _simulate(pipeline, stages, transfer_s) == pytest.approx(whole, rel=0.02)


@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 700))
def test_micro_batches_are_those_that_the_trainer_deals(batch, ranks, budget):
    hands = partition([1] * batch, [100] * batch, ranks, budget)
    planned = micro_batches(Examples.uniform(batch, 100), Strategy(Layout(dp=ranks), budget))
    assert planned.number == len(hands[0])
    assert planned.most_tokens >= 100 * max(len(each) for hand in hands for each in hand) - 100


@pytest.mark.parametrize("budget", [256, 512, 1024])
def test_uneven_examples_that_fit_a_budget_are_not_planned_as_if_they_overflowed(budget):
    sizes = [52, 65, 58, 55, 61, 57, 60, 56]
    examples = Examples.like(len(sizes), [[size] for size in sizes], 1)
    planned = micro_batches(examples, Strategy(Layout(pp=2), budget))
    assert planned.number == len(partition(sizes, sizes, 1, budget)[0])
