"""Tokenise parts in worker processes. As a script, it is one of them."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from paceline.data.store.parts import Part
from paceline.data.store.store import Reading, Store
from paceline.runtime import signals
from paceline.spec.errors import RunError, UserError


def write_parts(store: Store, parts: Sequence[Part], reading: Reading, cores: int) -> Iterator[int]:
    """Each part's tokens, as it is done. One Python process could not feed many cores."""
    left, count = iter(parts), min(len(parts), cores)
    with ExitStack() as cleanup:
        busy = [_start(cleanup, -(-cores // count)) for _ in range(count)]
        try:
            for each in busy:
                each.send((store, reading.settings, reading.model))
                each.send(next(left))
            while busy:
                each = cast(Connection, wait(busy)[0])
                if isinstance(outcome := each.recv(), Exception):
                    raise outcome
                if part := next(left, None):
                    each.send(part)
                else:
                    busy.remove(each)
                yield outcome
        except (EOFError, ConnectionError):
            raise RunError("A worker died. The same command goes on from there.") from None


def _start(cleanup: ExitStack, threads: int) -> Connection:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            env=os.environ | {"RAYON_NUM_THREADS": str(threads), "OMP_NUM_THREADS": "1"},
            pass_fds=[theirs.fileno()],
        )
    cleanup.callback(process.wait)
    cleanup.callback(process.kill)
    return cleanup.enter_context(Connection(ours.detach()))


def _serve(connection: Connection) -> None:
    store, settings, model = connection.recv()
    reading = Reading(settings, model)
    while True:
        part = connection.recv()
        try:
            outcome: int | Exception = store.write_part(part, reading)
        except UserError as error:
            outcome = UserError(str(error))
        except OSError as error:
            outcome = RunError(f"{store.folder} cannot be written: {error.strerror}.")
        connection.send(outcome)


if __name__ == "__main__":
    signals.end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
