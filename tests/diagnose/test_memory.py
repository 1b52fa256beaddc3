import json
import pickle

import pytest

from tests.support.recordings import facts, snapshot, titles

MIB = 1 << 20


@pytest.fixture
def read(tmp_path):
    def found(content):
        (tmp_path / "snapshot").write_bytes(pickle.dumps(content))
        return facts(tmp_path)

    return found


def test_real_peaks_are_as_expected(shared):
    folder = shared / "recordings/memory"
    found = {each["name"].rpartition("/")[2]: each for each in facts(folder)["recordings"]}
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        assert found[name]["peak_allocated_bytes"] == expected["peak_allocated_bytes"]
        assert not found[name]["growth_bytes_per_step"]
    top = found["medium_1024_training_memory_snapshot.pickle.gz"]["held_at_peak"][0]
    assert top["site"].endswith("in softmax") and top["count"] == 24  # one for each layer


@pytest.mark.parametrize("keep", [None, 25])
def test_the_peak_is_put_down_to_the_users_own_lines(read, keep):
    found = read(snapshot(keep=keep))
    assert found["peak_allocated_bytes"] == 192 * MIB + 4096 and not found["growth_bytes_per_step"]
    sites = [(each["site"], each["bytes"]) for each in found["held_at_peak"][:2]]
    assert sites == [("me/net.py:3 in run", 128 * MIB), ("me/net.py:1 in run", 64 * MIB)]
    assert (found["free_reserved_bytes"], found["largest_free_block_bytes"]) == (
        130 * MIB,
        65 * MIB,
    )


def test_growth_is_found_with_its_line_and_one_steps_layers_are_not_growth(read):
    found = read(snapshot(leak_bytes=MIB))
    assert found["growth_bytes_per_step"] == MIB and "net.py:4" in found["findings"][0]["evidence"]
    assert read(snapshot(steps=1))["growth_bytes_per_step"] is None


@pytest.mark.parametrize(("asked_mib", "is_scattered"), [(100, True), (200, False)])
def test_running_out_is_told_from_fragmentation(read, asked_mib, is_scattered):
    content = snapshot()
    content["device_traces"][0].append({"action": "oom", "size": asked_mib * MIB, "device_free": 9})
    title = titles(read(content))[0]
    assert title.startswith("Memory ran out") and ("scattered" in title) == is_scattered


def test_without_a_history_it_says_how_to_record_one(read):
    found = read(snapshot() | {"device_traces": [[]]})
    assert found["peak_allocated_bytes"] == 64 * MIB
    assert "_record_memory_history" in found["findings"][0]["advice"]
