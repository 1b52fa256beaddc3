import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.planner.pipeline.schedules import Action, Pass, make_schedule, peak_in_flight
from paceline.planner.pipeline.simulator import StageTimes, simulate
from paceline.planner.pipeline.stages import split_stages


def timed(ranks, micro_batches, chunks=1, split=False, transfer_s=0):
    stages = [StageTimes(1, 1, 1)] * (ranks * chunks)
    return simulate(make_schedule(ranks, micro_batches, chunks, split), stages, transfer_s)


def test_one_forward_one_backward_reads_as_in_the_paper():
    lines = [" ".join(map(str, actions)) for actions in make_schedule(2, 3)]
    assert lines == ["0F0 0F1 0B0 0F2 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"]


@settings(max_examples=300)
@given(st.integers(2, 9), st.integers(1, 40), st.integers(1, 4), st.booleans())
def test_a_schedule_does_everything_once_and_never_waits_for_ever(ranks, count, chunks, split):
    kinds = "FIW" if split else "FB"
    for rank, actions in enumerate(make_schedule(ranks, count, chunks, split)):
        stages = range(rank, ranks * chunks, ranks)
        assert Counter(actions) == Counter(itertools.product(stages, kinds, range(count)))
        for stage, each in itertools.product(stages, range(count)):
            places = [actions.index((stage, kind, each)) for kind in kinds]
            assert places == sorted(places)
        held = itertools.accumulate((a.kind == "F") - (a.kind == kinds[-1]) for a in actions)
        assert max(held) == peak_in_flight(rank, ranks, count, chunks, split)
    assert timed(ranks, count, chunks, split) >= 3 * count * chunks


@given(st.integers(2, 8), st.integers(1, 5), st.integers(2, 4))
def test_bubbles_and_memory_are_those_of_the_papers(ranks, rounds, chunks):
    count = ranks * rounds
    plain, split = timed(ranks, count), timed(ranks, count, split=True)
    assert plain == 3 * count + 3 * (ranks - 1)
    assert timed(ranks, count, chunks) == 3 * count * chunks + 3 * (ranks - 1)
    assert split == 3 * count + (ranks - 1)
    held = [[peak_in_flight(r, ranks, count, 1, s) for r in range(ranks)] for s in (False, True)]
    assert held == [list(range(ranks, 0, -1)), [ranks] * ranks]


def test_a_transfer_delays_the_way_there_and_back():
    assert timed(4, 1, transfer_s=0.5) == 4 * 3 + 6 * 0.5


def test_a_schedule_that_would_hang_is_refused():
    first, second = make_schedule(2, 1)
    with pytest.raises(ValueError, match="rank 0 would wait for ever at 0B0"):
        simulate([first[::-1], second], [StageTimes(1, 1, 1)] * 2)
    assert first[0] == Action(0, Pass.FORWARD, 0)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=8), st.integers(0, 60), st.data())
def test_stages_are_cut_as_well_as_trying_every_cut(costs, head, data):
    count = data.draw(st.integers(1, len(costs) + 1))
    stages, items = split_stages(costs, head, count), [*costs, head]
    assert [layer for stage in stages for layer in stage] == list(range(len(costs)))
    assert len(stages) == count and all(stages[:-1])

    def dearest(cuts):
        return max(sum(items[a:b]) for a, b in itertools.pairwise([0, *cuts, len(items)]))

    best = min(map(dearest, itertools.combinations(range(1, len(items)), count - 1)))
    assert dearest([stage.start for stage in stages[1:]]) == best


def test_the_output_layer_takes_layers_from_the_last_stage():
    assert list(map(len, split_stages([10] * 30, 80, 2))) == [19, 11]
    assert list(map(len, split_stages([10] * 33, 0, 8))) in (
        [4] * n + [5] + [4] * (7 - n) for n in range(8)
    )
