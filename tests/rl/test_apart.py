"""Ray asks cloud metadata addresses as it starts, so it runs only where there is no network."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from paceline import api
from paceline.spec.run_folder import RunFolder
from tests.support import stopping
from tests.support.post_training import rl_settings

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="unshare needs root")]


@contextmanager
def running(settings, folder):
    """In namespaces of its own, with which all of Ray's processes end."""
    (home := folder / "home").mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (file := folder / "settings.toml").unlink(missing_ok=True)
    api.save_settings(settings, file)
    script = 'ip link set lo up && mount -t tmpfs none /dev/shm && "$@"'
    command = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]
    command += [script, "sh", sys.executable, "-m", "paceline", "rl", file]
    environment = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/dev/shm"}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
    process.shown = (folder / "log").read_text
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def strike(process, folder, steps, name, number):
    """Signal the one of its processes that has this in its title, after so many steps."""
    while len(folder.metrics()) < steps:
        assert process.poll() is None, process.shown()
        time.sleep(0.05)
    found = psutil.Process(process.pid).children(recursive=True)
    next(x for x in found if name in " ".join(x.cmdline()) and x.name() != "sh").send_signal(number)


def test_without_a_lag_it_equals_together_even_if_a_sampler_and_a_trainer_die(terse, tmp_path):
    values = {"training__steps": 40, "rl__tail_batching": 0.3, "checkpoint__every": 2}
    values |= {"optimizer__lr": 1e-4}
    api.rl(rl_settings(terse, tmp_path / "together", **values))
    values |= {"rl__placement": "apart", "rl__ahead": 0, "rl__samplers": 2}
    folder = RunFolder(tmp_path / "run")
    with running(rl_settings(terse, folder.path, **values), tmp_path) as process:
        strike(process, folder, 2, "ray::_Actor", signal.SIGKILL)
        strike(process, folder, 10, "ray::_Worker", signal.SIGKILL)
        assert process.wait(200) == 0, process.shown()
    assert len(folder.events("sampler_lost")) == len(folder.events("worker_lost")) == 1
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
