import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.spec.settings.sections import OptimizerSettings
from paceline.train.schedule import learning_rate

SCHEDULES = {
    "linear": [0.85, 0.7, 0.55, 0.4, 0.25, 0.1],
    "cosine": [0.93971, 0.775, 0.55, 0.325, 0.16029, 0.1],
    "constant_then_decay": [1, 1, 1, 1, 0.55, 0.1],
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_ten_steps_with_four_of_warm_up(schedule):
    settings = OptimizerSettings(lr=1, warmup_steps=4, schedule=schedule)
    rates = [learning_rate(settings, step, 10) for step in range(1, 11)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, *SCHEDULES[schedule]], abs=1e-5)


@given(st.sampled_from(list(SCHEDULES)), st.integers(1, 60), st.integers(0, 70), st.floats(0, 1))
def test_the_rate_rises_then_falls_and_is_never_zero(schedule, steps, warmup, fraction):
    settings = OptimizerSettings(
        lr=2, warmup_steps=warmup, schedule=schedule, decay_fraction=fraction
    )
    rates = [learning_rate(settings, step, steps) for step in range(1, steps + 1)]
    assert min(rates) > 0 and max(rates) <= 2
    for step, (rate, following) in enumerate(itertools.pairwise(rates), 1):
        assert following > rate if step < warmup else 0.2 - 1e-9 < following <= rate
