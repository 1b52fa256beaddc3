"""Namespaces with only loopback, for real services. All that runs in them ends with them."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_QUIET |= {"RAY_TMPDIR": "/dev/shm", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}


def program(name):
    """`make test-slow` installs some into .venv/services."""
    places = [str(Path(sys.prefix, "services/bin")), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(places)) or pytest.skip(
        f"{name} is not installed"
    )


def wait_until(condition, timeout_s=120, shown=lambda: ""):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, shown()
        time.sleep(0.1)
    return result


class Island:
    def __init__(self, folder, first):
        self.folder, self._first, self._started = folder, first, []
        (home := folder / "home").mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = _QUIET | {"HOME": str(home)}

    def start(self, *command, cwd=None, **variables):
        log = self.folder / f"island-{len(self._started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                self._entering(command, cwd), env=self._env(variables), stdout=file, stderr=file
            )
        process.shown = log.read_text
        self._started.append(process)
        return process

    def run(self, *command, status=0, cwd=None, input=None, **variables):
        """With a `status` of None, any will do."""
        options = {"capture_output": True, "text": True, "timeout": 200, "input": input}
        done = subprocess.run(self._entering(command, cwd), env=self._env(variables), **options)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def paceline(self, *arguments, **options):
        return self.run(sys.executable, "-m", "paceline", *arguments, **options)

    def processes(self, words):
        """Those that have these words in their titles."""
        own = Path(f"/proc/{self._first}/ns/pid").readlink()
        found = []
        for each in psutil.process_iter(["cmdline", "name"]):
            is_meant = (
                words in " ".join(each.info["cmdline"] or ()) and each.info["name"] != "nsenter"
            )
            if is_meant and os.path.realpath(f"/proc/{each.pid}/ns/pid").endswith(str(own)):
                found.append(each)
        return found

    def close(self):
        os.kill(self._first, 9)
        for each in self._started:
            each.wait()

    def _entering(self, command, cwd):
        spaces = ["--net", "--mount", "--pid", f"--wdns={cwd or Path.cwd()}"]
        return ["nsenter", f"--target={self._first}", *spaces, *map(str, command)]

    def _env(self, variables):
        return os.environ | self.environment | variables


@contextmanager
def island(folder):
    if os.geteuid() != 0:
        pytest.skip("namespaces need root")
    script = f"{program('ip')} link set lo up && mount -t tmpfs none /dev/shm && echo"
    script += " && while :; do sleep 1; done"  # a shell reaps the orphans
    command = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]
    with subprocess.Popen(
        [*command, script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as holder:
        assert holder.stdout.readline()
        place = Island(folder, psutil.Process(holder.pid).children()[0].pid)
        try:
            yield place
        finally:
            place.close()
