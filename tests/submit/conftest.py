import json
import os

import pytest
import tomli_w

from paceline.spec.run.folder import RunFolder
from tests.support import training
from tests.support.examples import write_chats
from tests.support.island import wait_until
from tests.support.stopping import log

CPUS = {
    "per_node": 1,
    "device": {"name": "worker", "kind": "cpu", "fp32_tflops": 0.05},
    "node_link": {"gb_per_s": 1},
    "network": {"gb_per_s": 1},
}
CPUS["device"] |= {"memory_gib": 8, "memory_gb_per_s": 10}

# Python imports sitecustomize as it starts. Steps are slow until the test says to hurry.
_SITE = """
import os, sys, time
if "runtime.process" in " ".join(sys.orig_argv) or "default_worker" in " ".join(sys.orig_argv):
    import paceline.train.module as module
    real = module.TrainModule.update
    def patched(*arguments):
        os.path.exists({hurry!r}) or time.sleep(1)
        return real(*arguments)
    module.TrainModule.update = patched
"""


class Project:
    """A user's folder, with a run file, its data and a cluster file."""

    STEPS = 40

    def __init__(self, model, scratch):
        self.model, self.scratch, self.path = model, scratch, scratch / "my 'work' 100%"
        self.path.mkdir()
        self.out = 'runs/"first" $(HOME)\n%j; $$'
        self.folder = RunFolder(self.path / self.out)
        self.data = write_chats(self.path / "chats `x`.jsonl")
        run = {
            "model": {"name": str(model)},
            "data": {"train": self.data.name},
            "training": {"steps": self.STEPS, "precision": "fp32"},
            "parallel": {"devices": 2},
            "checkpoint": {"every": 4},
            "health": {"respond": False},
            "output": {"dir": self.out},
        }
        (self.path / "run.toml").write_text(tomli_w.dumps(run))
        (site := scratch / "site").mkdir()
        (site / "sitecustomize.py").write_text(_SITE.format(hurry=str(scratch / "hurry")))
        self.paced = {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
        self.cluster()

    def cluster(self, **tables):
        (self.path / "cluster.toml").write_text(tomli_w.dumps(CPUS | tables))

    def hurry(self):
        (self.scratch / "hurry").touch()

    def submit(self, island, to, *flags, **options):
        return island.paceline("submit", "run.toml", "--to", to, *flags, cwd=self.path, **options)

    def ask(self, island, command="status"):
        return json.loads(island.paceline(command, self.folder.path, "--json").stdout)

    def wait_until(self, condition, timeout_s=150):
        file = self.folder.log_file
        wait_until(condition, timeout_s, lambda: file.exists() and file.read_text())

    def wait_for_steps(self, count):
        goal = len(self.folder.metrics()) + count
        self.wait_until(lambda: len(self.folder.metrics()) >= goal)

    def assert_is_the_unbroken_run(self):
        whole = training.train(
            self.model, self.data, self.scratch / "whole", training__steps=self.STEPS
        )
        assert log(self.folder, "step", "tokens") == log(whole, "step", "tokens")
        losses = [sum(log(folder, "loss"), ()) for folder in (self.folder, whole)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
        assert self.folder.is_finished


@pytest.fixture
def project(tiny, tmp_path):
    return Project(tiny(), tmp_path)
