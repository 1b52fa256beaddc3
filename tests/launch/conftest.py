import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from paceline.cli.main import main
from paceline.spec.run.folder import RunFolder
from tests.support.examples import write_chats
from tests.support.ranks import on_ranks

# Python imports sitecustomize as it starts, so that is where workers get their faults.
# Launchers are left alone, as they would spend seconds importing PyTorch.
_SITE = """
import os, pathlib, sys, time
def once():
    mark = pathlib.Path({folder!r}, "struck")
    return not mark.exists() and not mark.touch()
def patch():
    from paceline.train.module import TrainModule
    def patched(module, batch, loss, real=TrainModule.update):
        step, rank = module.optimizer.steps + 1, int(os.environ.get("RANK", 0))
        {fault}
        return real(module, batch, loss)
    TrainModule.update = patched
if "runtime.process" in " ".join(sys.orig_argv):
    time.sleep({import_s})
    os.register_at_fork(after_in_child=patch)
elif "RANK" in os.environ:
    patch()
"""


def _command(_, line):
    return main(line)


class Commands:
    """Starts `paceline train` for one run folder, and leaves no process behind."""

    def __init__(self, model, folder):
        self.folder, self._scratch, self._started = RunFolder(folder / "run"), folder, []
        self.flags = ["train", f"--model={model}", f"--data={write_chats(folder / 'chats.jsonl')}"]
        # A response to this machine's own noise would change the rounding.
        self.flags += ["--precision=fp32", "--set=health.respond=false"]

    def start(
        self, *flags, fault="pass", import_s=0, launcher=(), popen=subprocess.Popen, out=None
    ):
        """`fault` is a line that each worker runs before each step. `import_s` delays its start."""
        (site := self._scratch / f"site-{len(self._started)}").mkdir()
        script = _SITE.format(folder=str(self._scratch), fault=fault, import_s=import_s)
        (site / "sitecustomize.py").write_text(script)
        command = [sys.executable, *launcher, "-m", "paceline", *self.flags, *flags]
        paths = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
        with (site / "log").open("w") as log:
            process = popen(
                [*command, f"--out={out or self.folder.path}"],
                env=os.environ | {"PYTHONPATH": paths},
                stdout=log,
                stderr=log,
            )
        process.shown = (site / "log").read_text
        self._started.append(process)
        return process

    def unbroken(self, *flags, ranks=1):
        """The same run without faults. It starts no new Python, whose imports take seconds."""
        folder = RunFolder(self._scratch / "unbroken")
        line = [*self.flags, *flags, f"--out={folder.path}"]
        assert (on_ranks(ranks, _command, line) if ranks > 1 else [main(line)]) == [0] * ranks
        return folder

    def wait_until(self, condition, timeout_s=90):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, "\n".join(each.shown() for each in self._started)
            time.sleep(0.05)

    def wait_for_steps(self, count):
        goal = len(self.folder.metrics()) + count
        self.wait_until(lambda: len(self.folder.metrics()) >= goal)

    def pids(self):
        return {event["rank"]: event["pid"] for event in self.folder.events("worker_started")}

    def assert_no_worker_is_left(self):
        def is_gone(pid):
            with suppress(psutil.NoSuchProcess):
                return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
            return True

        started = self.folder.events("worker_started")
        self.wait_until(lambda: all(is_gone(event["pid"]) for event in started), 5)

    def close(self):
        for process in self._started:
            with suppress(psutil.Error):
                for each in psutil.Process(process.pid).children(recursive=True):
                    each.kill()
            process.kill()
            process.wait()


@pytest.fixture
def commands(tiny, tmp_path):
    yield (commands := Commands(tiny(), tmp_path))
    commands.close()
