import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import recorded
from paceline.api import Detector, Slowdown, UserError


def run(detector, times, work=1.0, steps=60):
    """`times(step)` gives the ranks' seconds, to which a little noise is added."""
    random = np.random.default_rng(0)
    return [
        (step, each)
        for step in range(1, steps + 1)
        for each in detector.observe(
            step, times(step) * random.normal(1, 0.01, np.shape(times(step))), work
        )
    ]


@pytest.mark.parametrize("first", [1, 20])
def test_a_rank_at_half_speed_is_named_within_five_steps_and_its_end_too(first):
    (found_at, start), (ended_at, end) = run(Detector(2), lambda n: [1, 1 + (first <= n <= 40)])
    assert start == Slowdown((1,), first, None, pytest.approx(2, rel=0.05)) and found_at < first + 5
    assert end == Slowdown((1,), first, 40, start.factor) and ended_at <= 45


@pytest.mark.parametrize(
    "times",
    [
        lambda n: [1, 9 if n % 10 < 2 else 1, 1, 1],
        lambda n: [1, 1, 1.05, 1],
        lambda n: [5 / min(n, 5)] * 4,
        lambda n: [1, 1, 0.5, 1],
    ],
    ids=["spikes", "too small", "warming up", "one is faster"],
)
def test_what_is_no_slowdown_raises_no_alarm(times):
    assert not run(Detector(4), times, steps=300)


def test_time_is_held_against_work_and_fixed_costs_are_excused():
    work = np.array([1, 1, 3, 0.1, 0])
    assert not run(Detector(5), lambda _: work + 0.2, work)
    ((_, found),) = run(Detector(5), lambda _: (work + 0.2) * [1, 1, 2, 1, 1], work)
    assert found.ranks == (2,)


def test_a_slow_rank_stays_known_when_it_is_dealt_less():
    detector = Detector(2)
    run(detector, lambda _: [1, 2])
    assert not run(detector, lambda _: [4, 4], [4, 2])
    assert detector.factors == pytest.approx([1, 2], rel=0.05)


def test_a_slowdown_that_eases_is_sized_by_what_came_since():
    detector = Detector(2)
    run(detector, lambda _: [1, 2.5])
    run(detector, lambda _: [1, 1.2], steps=3)
    for _ in range(20):
        run(detector, lambda _: [1, 1.2], steps=1)
        assert detector.factors[1] == pytest.approx(1.2, rel=0.05)


def test_stages_are_held_against_their_own_peers_and_their_own_past():
    found = run(
        Detector(6, groups=3),
        lambda n: np.array([1, 1, 3, 3, 2, 4]) * ([1, 1, 2, 2, 1, 1] if n > 30 else 1),
    )
    assert [(each.ranks, each.first_step) for _, each in found] == [((5,), 1), ((2, 3), 31)]


def test_half_of_the_ranks_can_be_slow_at_once():
    found = run(Detector(16), lambda _: [1.5] * 8 + [1] * 8, steps=15)
    assert [each.ranks for _, each in found] == [(rank,) for rank in range(8)]


@given(
    st.lists(st.lists(st.floats(), min_size=4, max_size=4), max_size=30), st.sampled_from([1, 2, 4])
)
def test_whatever_the_times_each_end_follows_its_start(steps, groups):
    detector, open_now = Detector(4, groups=groups), []
    for step, seconds in enumerate(each for each in steps for _ in range(6)):
        for each in detector.observe(step, seconds):
            assert each.first_step <= (step if each.last_step is None else each.last_step) <= step
            (open_now.append if each.last_step is None else open_now.remove)(each.ranks)
        assert {*np.flatnonzero(detector.factors > 1)} == {r for each in open_now for r in each}


def test_bad_arguments_are_named():
    with pytest.raises(UserError, match="groups must divide"):
        Detector(4, groups=3)
    with pytest.raises(UserError, match="whole numbers"):
        Detector("2")
    for seconds in ([1, 2], 1.0):
        with pytest.raises(UserError, match="one number for each of 4 ranks"):
            Detector(4).observe(1, seconds)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", recorded.SLOW_STRETCHES)
def test_the_slow_stretches_of_real_jobs_are_found(shared, pattern):
    first, last = recorded.SLOW_STRETCHES[pattern]
    found = recorded.stretches_found(shared / "recordings/steptimes", pattern)
    shares = [
        (min(last, e.last_step) - max(first, e.first_step)) / (e.last_step - e.first_step)
        for e in found
    ]
    assert max(shares) > 0.85 and len(found) < 5


@pytest.mark.slow
def test_on_recorded_noise_slow_ranks_are_found_and_healthy_runs_pass(shared):
    noise = recorded.noises(shared / "recordings/steptimes")
    assert all(recorded.steps_to_find(seed, noise) for seed in range(60))
    assert not any(recorded.raises_alarm(seed, noise) for seed in range(12))
