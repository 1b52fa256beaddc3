from types import SimpleNamespace

import pytest
import torch.distributed as dist

from paceline.launch import peers
from paceline.launch.supervisor import Fault

FAULT = Fault("killed", "was killed", rank=0)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(peers, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def node(store, number, nodes):
    return peers.Peers(store, number, nodes, node_size=8, host="", timeout_s=60)


def test_a_node_of_a_large_job_asks_for_faults_twice_a_second(clock):
    store, questions = dist.HashStore(), []
    counting = SimpleNamespace(
        set=store.set, check=lambda keys: questions.append(keys) or store.check(keys)
    )
    own = node(counting, 1, nodes=1000)
    for tick in range(160):
        clock.now = tick / 16
        assert own.announced() is None
    assert len(questions) == 20


@pytest.mark.parametrize(("nodes", "delay_s"), [(2, 0.05), (1000, 0.5)])
def test_a_fault_is_known_to_its_node_at_once_and_to_the_others_soon(clock, nodes, delay_s):
    store = dist.HashStore()
    first, second = node(store, 0, nodes), node(store, 1, nodes)
    assert first.announced() is None and second.announced() is None
    assert first.announce(FAULT)
    assert first.announced() == FAULT
    clock.now = delay_s
    assert second.announced() == FAULT
