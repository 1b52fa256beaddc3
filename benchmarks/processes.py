"""Run Python modules against a deadline, offline, and leave no process behind."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

ROOT = Path(__file__).parents[1]

_SHOWN_CHARS = 6000
_FALLBACKS = ("takes its place", "now run eagerly")


class Failed(Exception):
    pass


class Process:
    def __init__(self, child: subprocess.Popen[bytes], folder: Path, deadline: float) -> None:
        self._child, self._folder, self._deadline = child, folder, deadline

    @property
    def output(self) -> str:
        """Both streams, so far."""
        return self._read("stderr") + self._read("stdout")

    def wait_for(self, found: Callable[[], T | None]) -> T:
        """The first result that is true, while the process runs."""
        while not (result := found()):
            if self._child.poll() is not None or time.monotonic() > self._deadline:
                raise self._failure("It ended, or the time was up, before it was ready.")
            time.sleep(0.01)
        return result

    def finish(self) -> str:
        """What it printed. To have fallen back from a kernel or a graph is a failure too."""
        try:
            status = self._child.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise self._failure("The time was up.") from None
        if status or any(each in self.output for each in _FALLBACKS):
            raise self._failure(f"Its exit status was {status}." if status else "It fell back.")
        return self._read("stdout")

    def _read(self, stream: str) -> str:
        return (self._folder / stream).read_text(errors="replace")

    def _failure(self, cause: str) -> Failed:
        return Failed(f"{self.output[-_SHOWN_CHARS:]}\n{cause}")


@contextmanager
def started(
    arguments: Sequence[str], deadline: float, variables: Mapping[str, str] | None = None
) -> Iterator[Process]:
    """`python -m` with these arguments. At the end it is killed, with all that it has started."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "stdout").open("wb") as stdout,
        Path(folder, "stderr").open("wb") as stderr,
    ):
        child = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env={"OMP_NUM_THREADS": "1", **environment, **(variables or {})},
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            yield Process(child, Path(folder), deadline)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def run(arguments: Sequence[str], deadline: float) -> str:
    with started(arguments, deadline) as process:
        return process.finish()
