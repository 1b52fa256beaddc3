"""Ray asks cloud metadata addresses as it starts, so it runs only where there is no network."""

import signal
import sys
from contextlib import contextmanager

import pytest

from paceline import api
from paceline.spec.run.folder import RunFolder
from tests.support import stopping
from tests.support.island import island, wait_until
from tests.support.post_training import rl_settings

pytestmark = [pytest.mark.slow, pytest.mark.alone]


@contextmanager
def running(settings, folder):
    (file := folder / "settings.toml").unlink(missing_ok=True)
    api.save_settings(settings, file)
    with island(folder) as place:
        process = place.start(sys.executable, "-m", "paceline", "rl", file)
        process.island = place
        yield process


def strike(process, folder, steps, name, number):
    """Signal the one of its processes that has this in its title, after so many steps."""
    wait_until(lambda: len(folder.metrics()) >= steps or process.poll() is not None)
    assert process.poll() is None, process.shown()
    process.island.processes(name)[0].send_signal(number)


def test_without_a_lag_it_equals_together_even_if_workers_die_or_hang(terse, tmp_path):
    values = {"training__steps": 40, "rl__tail_batching": 0.3, "checkpoint__every": 2}
    values |= {"optimizer__lr": 1e-4}
    api.rl(rl_settings(terse, tmp_path / "together", **values))
    values |= {"rl__placement": "apart", "rl__ahead": 0, "rl__samplers": 2}
    values |= {"recovery__hang_timeout_s": 12}
    folder = RunFolder(tmp_path / "run")
    with running(rl_settings(terse, folder.path, **values), tmp_path) as process:
        strike(process, folder, 2, "ray::Sampler", signal.SIGKILL)
        strike(process, folder, 10, "ray::Trainer", signal.SIGKILL)
        strike(process, folder, 20, "ray::Sampler", signal.SIGSTOP)
        assert process.wait(200) == 0, process.shown()
    assert [each["cause"] for each in folder.events("sampler_lost")] == ["died", "hung"]
    assert len(folder.events("worker_lost")) == 1
    names, together = ("reward", "tokens"), RunFolder(tmp_path / "together")
    # Later on, the rounding of other batches might tip a draw.
    assert stopping.log(folder, *names)[:14] == stopping.log(together, *names)[:14]
    assert max(each["max_log_prob_gap"] for each in folder.metrics()) < 1e-4


def test_it_runs_a_bounded_way_ahead_learns_and_resumes(tiny, tmp_path):
    values = {"rl__placement": "apart", "rl__ahead": 2, "parallel__layout": "fsdp=2"}
    values |= {"training__steps": 36, "rl__max_tokens": 4, "rl__group_size": 16}
    values |= {"optimizer__lr": 0.005, "optimizer__eps": 1e-8, "data__holdout": 0.3}
    folder = RunFolder(tmp_path / "run")
    settings = rl_settings(tiny(), folder.path, "letters", **values)
    with running(settings, tmp_path) as process:
        strike(process, folder, 5, "paceline rl", signal.SIGTERM)
        assert process.wait(100) == 128 + signal.SIGTERM and "is saved" in process.shown()
    done = len(folder.metrics())
    with running(settings, tmp_path) as process:
        assert process.wait(200) == 0, process.shown()
    steps = folder.metrics()
    assert [x["lag"] for x in steps] == [
        min(n, 2) for part in (done, 36 - done) for n in range(part)
    ]
    assert all((x["log_prob_gap"] > 1e-4) == bool(x["lag"]) for x in steps[:8])
    assert steps[-1]["eval_reward"] > 0.8 > 0.2 > steps[0]["reward"]
