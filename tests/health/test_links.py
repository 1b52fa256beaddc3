from hypothesis import given
from hypothesis import strategies as st

from paceline.health.probes import ProbeResults, rounds


@given(st.integers(1, 8), st.integers(1, 9), st.integers(1, 7))
def test_each_ring_is_covered_in_a_few_rounds_of_separate_pairs(node_size, nodes_each, stages):
    ranks = node_size * nodes_each * stages
    found = rounds(ranks, node_size, stages)
    assert len(found) <= 9
    for pairs in found:
        assert len({rank for pair in pairs for rank in pair[1:]}) == 2 * len(pairs)
    tested = {frozenset(pair[1:]) for pairs in found for pair in pairs}
    for rank in range(ranks):
        within = rank - rank % node_size + (rank + 1) % node_size
        neighbours = {within, (rank + node_size) % ranks, (rank + ranks // stages) % ranks}
        assert all(frozenset([rank, each]) in tested for each in neighbours - {rank})


def faults(is_slow, rates=(1,) * 12):
    """Of six nodes of two ranks."""
    pairs = [pair for each in rounds(12, 2) for pair in each]
    seconds = {p: (0.01 if p.kind == "network" else 0.001) * (1 + 9 * is_slow(p)) for p in pairs}
    return ProbeResults(
        list(rates), [{"host": f"n{rank // 2}"} for rank in range(12)], seconds, 0
    ).faults(2)


def test_a_slow_link_names_both_ends_and_several_name_what_they_share():
    assert faults(lambda _: False) == []
    assert faults(lambda pair: pair[1:] == (3, 5)) == [
        (
            ["n1", "n2"],
            "The link from rank 3 on n1 to rank 5 on n2 is 10.0x slower than the others.",
        )
    ]
    assert faults(lambda pair: pair.kind == "network" and 5 in pair) == [
        (["n2"], "Rank 5 on n2 has slow links.")
    ]


def test_a_slow_device_is_named_and_its_late_answers_are_not_held_against_its_links():
    found = faults(lambda pair: 0 in pair, rates=(0.5, *[1] * 11))
    assert found == [(["n0"], "Rank 0 on n0 computes 2.0x slower than its peers.")]
