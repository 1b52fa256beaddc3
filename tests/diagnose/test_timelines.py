import json

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from tests.support.recordings import facts, titles, write_operations

LENGTHS = np.random.default_rng(0).uniform(0.5, 1.5, (6, 2, 8))
PAUSES = np.random.default_rng(0).random((6, 2, 4, 8)) < 0.04
FAULTS = {
    "worker": lambda step, replica, stage, n, forward: 1.5 if (replica, stage) == (1, 2) else 1,
    "stage": lambda step, replica, stage, n, forward: 1.4 if stage == 3 else 1,
    "sequence_lengths": lambda step, replica, stage, n, forward: LENGTHS[step, replica, n],
    "gc": lambda step, replica, stage, n, forward: (
        1 + 4 * forward * PAUSES[step, replica, stage, n]
    ),
}


@pytest.mark.parametrize(
    ("name", "cause", "title"),
    [("AR", "worker", "Rank 0 is slow"), ("ST", "stage", "Stage 3 has more")],
)
def test_bytedances_slowdowns_and_causes_are_matched(shared, name, cause, title):
    folder = shared / f"recordings/whatif/bytedance_{name}"
    found, theirs = facts(folder), json.loads((folder / f"result-{name}.json").read_text())
    assert found["slowdown"] == pytest.approx(theirs["blocking_slowdown"], rel=0.01)
    assert found["cause"] == cause and titles(found)[0].startswith(title) and not found["warnings"]


@pytest.mark.parametrize("cause", FAULTS)
def test_each_cause_is_told_from_the_others(tmp_path, cause):
    step_s, fault = write_operations(tmp_path / "t", FAULTS[cause]), FAULTS[cause]
    means = [
        np.mean([fault(*each, forward) for each in np.ndindex(6, 2, 4, 8)]) for forward in (0, 1)
    ]
    even_s = write_operations(tmp_path / "even", lambda *each: means[each[-1]])
    found = facts(tmp_path / "t")
    assert found["slowdown"] == pytest.approx(step_s / even_s, rel=1e-3) and step_s > 1.1 * even_s
    assert found["cause"] == cause and len(found["findings"]) == 1
    even = facts(tmp_path / "even")
    assert (even["slowdown"], even["cause"], even["findings"]) == (1, None, [])


def test_a_worker_that_is_slow_for_a_while_is_not_taken_for_long_sequences(tmp_path):
    write_operations(tmp_path / "t", lambda *each: 3 if each[0] < 2 and each[1:3] == (0, 1) else 1)
    assert titles(facts(tmp_path)) == ["Rank 2 is slow"]


def test_steps_that_are_not_whole_are_named_and_left_out(tmp_path):
    write_operations(tmp_path / "t", FAULTS["stage"])
    whole, table = facts(tmp_path), pq.read_table(tmp_path / "t")
    pq.write_table(table.filter((pc.field("step") != 4) | (pc.field("rank") != 3)), tmp_path / "t")
    found = facts(tmp_path)
    assert found["slowdown"] == whole["slowdown"] and "of step 4," in found["warnings"][0]


def test_without_a_pipeline_a_step_that_is_slow_throughout_is_the_workers(tmp_path):
    write_operations(tmp_path / "t", lambda *each: 2 if each[0] < 2 and each[1] else 1, stages=1)
    assert facts(tmp_path)["cause"] == "worker"
