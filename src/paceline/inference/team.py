"""The processes that hold the other parts of a model, and repeat each call of this one's runner.

Calls go down their standard input. So they wait without a timeout, and end when this process does.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from paceline.inference.runner import Runner
from paceline.runtime.joining import join_local_world
from paceline.spec.architecture import Architecture
from paceline.spec.errors import RunError, UserError

P = ParamSpec("P")
R = TypeVar("R")

_LEAVING_S = 10.0


class Team:
    def __init__(
        self, shape: Architecture, dtype: torch.dtype, bits: int | None, size: int
    ) -> None:
        if size > 1 and dist.is_initialized():
            raise UserError("An engine on several devices needs a process without a process group.")
        self._followers: list[subprocess.Popen[bytes]] = []
        with ExitStack() as cleanup:
            meeting = None
            if size > 1:
                meeting = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "store")
            cleanup.callback(self._dismiss)
            # They find modules as this process does. Ctrl-C is for it alone, which ends them.
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            for rank in range(1, size):
                command = [sys.executable, "-P", "-m", __name__, str(meeting), str(rank), str(size)]
                follower = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    env=environment,
                    start_new_session=True,
                )
                self._followers.append(follower)
            self._send((shape, dtype, bits))
            self.world = cleanup.enter_context(join_local_world(meeting, 0, size))
            # NCCL's ranks leave a group together, so the others must be on their way first.
            cleanup.callback(self._hang_up)
            self.runner = Runner(shape, dtype, bits, self.world)
            cleanup.callback(self.runner.adapters.close)
            self.close = cleanup.pop_all().close

    def call(
        self, method: Callable[Concatenate[Runner, P], R], *arguments: P.args, **named: P.kwargs
    ) -> R:
        """Call a method of every rank's runner, and give the first's result."""
        if not self._followers:
            return method(self.runner, *arguments, **named)
        try:
            self._send((method.__name__, arguments, named))
            return method(self.runner, *arguments, **named)
        except (OSError, RuntimeError) as error:  # the ranks are now out of step for good
            raise RunError(
                f"One of the model's {self.world.size} processes has failed: {error}"
            ) from None

    def _send(self, message: Any) -> None:
        content = pickle.dumps(message)
        for follower in self._followers:
            assert follower.stdin
            follower.stdin.write(content)
            follower.stdin.flush()

    def _hang_up(self) -> None:
        for follower in self._followers:
            assert follower.stdin
            with suppress(OSError):
                follower.stdin.close()

    def _dismiss(self) -> None:
        self._hang_up()
        for follower in self._followers:
            with suppress(subprocess.TimeoutExpired):
                follower.wait(_LEAVING_S)
            follower.kill()
            follower.wait()


def _follow(meeting: Path, rank: int, size: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the running requests are still to be finished
    calls = sys.stdin.buffer
    with suppress(EOFError):
        shape, dtype, bits = pickle.load(calls)
        with join_local_world(meeting, rank, size) as world:
            runner = Runner(shape, dtype, bits, world)
            while True:
                name, arguments, named = pickle.load(calls)
                getattr(runner, name)(*arguments, **named)


if __name__ == "__main__":
    _follow(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
