from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from paceline.data.loading.order import ExampleOrder, permute
from paceline.data.loading.partition import partition


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_the_shuffle_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


def test_the_shuffle_mixes_and_differs_by_seed():
    one, two = (permute(np.arange(5000), 5000, seed) for seed in (0, 1))
    for other in (np.arange(5000), two, np.roll(one, 1)):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.05


@given(st.integers(1, 60), st.integers(0, 9), st.integers(1, 70), st.integers(0, 99))
def test_each_epoch_holds_each_training_example_once(trained, held_out, batch_size, seed):
    order = ExampleOrder(trained + held_out, held_out, batch_size, seed, epochs=3)
    stream = [index for step in range(1, order.steps + 1) for index in order.examples(step)]
    assert len(stream) == 3 * trained
    for start in range(0, len(stream), trained):
        epoch = stream[start : start + trained]
        assert sorted(epoch + order.held_out_examples()) == list(range(trained + held_out))


def test_a_step_of_a_vast_corpus_needs_no_earlier_step():
    order = ExampleOrder(10**12, 0, 96, seed=0, epochs=2)
    assert len(set(order.examples(10**10))) == 96
    assert order.examples(1) != ExampleOrder(10**12, 0, 96, seed=1).examples(1)


@given(st.lists(st.integers(1, 700), max_size=96), st.integers(1, 9), st.integers(1, 1000))
def test_dealing_loses_nothing_and_keeps_ranks_level(sizes, ranks, budget):
    costs = [size * 1000 + size**2 for size in sizes]
    hands = partition(costs, sizes, ranks, budget)
    dealt = Counter(index for hand in hands for batch in hand for index in batch)
    assert dealt == Counter(range(len(sizes)))
    assert len(hands) == ranks and len({len(hand) for hand in hands}) == 1 and hands[0]
    for batch in (batch for hand in hands for batch in hand):
        assert len(batch) == 1 or sum(sizes[index] for index in batch) <= budget
    loads = [sum(costs[index] for batch in hand for index in batch) for hand in hands]
    assert max(loads) - min(loads) <= max(costs, default=0)


def test_dealing_goes_by_cost_and_not_by_tokens():
    sizes = [400, 100, 100, 100, 100, 100, 100]
    hands = partition([size**2 for size in sizes], sizes, ranks=2, token_budget=1000)
    assert hands == [[[0]], [[1, 2, 3, 4, 5, 6]]]
