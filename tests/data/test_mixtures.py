from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import api
from paceline.data.loading import order
from paceline.data.loading.loader import load_data
from paceline.data.loading.order import ExampleOrder
from paceline.data.loading.sampler import Blend, split_by_weight
from paceline.spec.model.source import locate_model
from paceline.spec.settings.sections import SourceSettings
from tests.support.examples import write_jsonl
from tests.support.training import settings

WEIGHTS = st.lists(st.floats(0, 10), min_size=1, max_size=6).filter(any)


@given(WEIGHTS, st.integers(0, 10**12))
def test_one_more_example_goes_to_one_source_and_all_stay_near_their_shares(weights, count):
    weights = [*map(Fraction, weights)]
    before, after = split_by_weight(count, weights), split_by_weight(count + 1, weights)
    assert sorted(b - a for a, b in zip(before, after, strict=True)) == [0] * (len(weights) - 1) + [
        1
    ]
    for number, weight in zip(before, weights, strict=True):
        assert abs(number - count * weight / sum(weights)) <= len(weights) / 2 * bool(weight)


@given(
    st.dictionaries(st.integers(1, 12), st.floats(0, 3), max_size=3),
    st.dictionaries(st.integers(1, 12), st.integers(1, 4), max_size=3),
    st.integers(1, 7),
)
def test_each_step_goes_on_where_the_last_ended_but_for_its_skip(changes, skips, size):
    sources = [
        SourceSettings(data="a", weight=1),
        SourceSettings(data="b", weight=2, weight_from=changes),
    ]
    blend = Blend.of(sources, skips, size)
    for step in range(1, 14):
        last, start, end = (
            blend.taken(step - 1, size),
            blend.taken(step, 0),
            blend.taken(step, size),
        )
        assert sum(start) - sum(last) == size * skips.get(step, 0) and sum(end) - sum(start) == size
        assert all(a <= b <= c for a, b, c in zip(last, start, end, strict=True))


@given(st.integers(1, 300), st.integers(0, 20), st.integers(1, 9))
def test_an_epoch_in_blocks_has_each_example_once_and_reads_few_blocks_at_a_time(
    monkeypatch, trained, held_out, block
):
    monkeypatch.setattr(order, "WINDOW_BLOCKS", 4)
    shuffle = ExampleOrder(trained + held_out, held_out, 1, seed=3, block=block)
    epoch = shuffle.at(range(trained, 2 * trained))
    assert sorted(epoch + shuffle.held_out_examples()) == list(range(trained + held_out))
    if not held_out:
        windows = (epoch[start : start + 4 * block] for start in range(0, trained, 4 * block))
        assert all(len({each // block for each in some}) <= 4 for some in windows)
    assert trained < 30 or epoch != shuffle.at(range(trained))


@pytest.fixture
def mixed(model, tmp_path):
    def data(weights, **values):
        for name, weight in weights.items():
            path = write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * 799}])
            values[f"data__mixture__{name}"] = {"data": str(path), "weight": weight} | values.pop(
                name, {}
            )
        asked = settings(model, "", data__train=(), data__seq_len=8, **values)
        return load_data(asked, locate_model(str(model), weights=False))

    return data


def test_ten_thousand_steps_follow_the_weights_as_they_change(mixed):
    later = {"weight_from": {6001: 0}}
    data = mixed({"a": 0.617, "b": 0.38, "c": 0.003}, a=later, training__steps=10_000)
    stages = [Counter(), Counter()]
    for step in range(1, 10_001):
        stages[step > 6000].update(data.sampler.counts(step))
    assert [x / 48_000 for x in stages[0].values()] == pytest.approx([0.617, 0.38, 0.003], abs=3e-5)
    assert [x / 32_000 for x in stages[1].values()] == pytest.approx(
        [0, 380 / 383, 3 / 383], abs=3e-5
    )
    assert Counter(chr(x.tokens[0]) for x in data.step(77)) == +Counter(data.sampler.counts(77))
    assert data.sampler.epochs(10_000)["a"] == stages[0]["a"] / 100


def test_each_source_is_gone_through_before_any_of_it_comes_again(mixed):
    data = mixed({"a": 1, "b": 3}, training__tokens="3.2k")
    seen = [
        index
        for step in range(1, data.sampler.order.steps + 1)
        for index in data.sampler.indices(step)
    ]
    assert Counter(seen) == {index: 1 if index < 100 else 3 for index in range(200)}


def test_a_source_goes_on_where_it_was_under_other_weights(mixed):
    before, after = (
        mixed({"a": 1, "b": 1}, training__steps=9),
        mixed({"c": 1, "a": 3}, training__steps=9),
    )
    after = after.resumed(before.sampler.position_after(5))
    assert [n - 100 for n in after.sampler.indices(6)[2:6]] == before.sampler.indices(6)[:4]
    assert after.sampler.epochs(6) == {"c": 0.02, "a": 0.26}


@pytest.mark.parametrize(
    ("weights", "values", "words"),
    [
        ({"a": 1}, {}, "--steps or --tokens"),
        ({"a": 0}, {"training__steps": 1}, "every weight"),
        ({"a": -1}, {}, "data.mixture.a.weight = -1"),
        ({"a": 1}, {"a": {"wieght": 1}}, "data.mixture.a.wieght"),
    ],
)
def test_a_mixture_that_makes_no_sense_is_refused(mixed, weights, values, words):
    with pytest.raises(api.UserError, match=words):
        mixed(weights, **values)
