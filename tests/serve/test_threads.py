"""A second team of OpenMP's threads slows every step, even while it is idle."""

import sys
import time

import psutil
import pytest
import torch

from paceline import api
from paceline.inference import adapters
from paceline.runtime import cpu
from paceline.serve.worker import EngineThread, Metrics
from tests.support.generation import engine_for, save_adapter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.alone,
    pytest.mark.skipif(
        sys.platform != "linux" or torch.get_num_threads() == 1,
        reason="needs a team of GNU's OpenMP",
    ),
]


def threads():
    return {each.id for each in psutil.Process().threads()}


def new_team():
    cpu.release_omp_threads()
    before = threads()
    torch.ones(1 << 20).exp()
    return threads() - before


def assert_ends(team):
    deadline = time.monotonic() + 5
    while team & threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert team and not team & threads()


def test_the_thread_that_loaded_the_model_keeps_no_team(tiny):
    with engine_for(tiny()) as engine:
        team = new_team()
        EngineThread(engine, Metrics(engine), on_failure=lambda: None).stop()
        assert_ends(team)


def test_the_thread_that_read_an_adapter_keeps_no_team(tiny, tmp_path, monkeypatch):
    real, teams = adapters._merged, []
    monkeypatch.setattr(adapters, "_merged", lambda *x: teams.append(new_team()) or real(*x))
    with engine_for(tiny()) as engine:
        engine.add_adapter("a", save_adapter(tiny(), tmp_path, 2, ["v_proj"]))
        engine.generate([[1]], api.Sampling(max_tokens=1), "a")
        assert_ends(teams[-1])
