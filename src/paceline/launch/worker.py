"""The life of one worker process."""

import atexit
import faulthandler
import logging
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch.distributed as dist

from paceline.launch.mailbox import Mailbox
from paceline.runtime.heartbeat import Heartbeat
from paceline.runtime.joining import join_world
from paceline.runtime.world import World
from paceline.spec.errors import LeftOut, RunError, Stopped, TryAgain, UserError
from paceline.spec.terminal import log_handler

Work = Callable[[World, Heartbeat], None]

_KINDS = {UserError: "mistake", TryAgain: "retry", RunError: "fatal"}


@dataclass(frozen=True)
class Assignment:
    work: bytes
    """A pickled `Work`, from this worker's own launcher."""
    environment: dict[str, str]
    mailbox: Mailbox


def main(assignment: Assignment) -> NoReturn:
    os.environ.update(assignment.environment)
    faulthandler.enable()
    logging.getLogger("paceline").addHandler(log_handler())
    mailbox = assignment.mailbox
    # It beats until the process is gone, since even an exit can hang.
    heart = Heartbeat(partial(mailbox.post_pulse, mailbox.open())).__enter__()
    try:
        with join_world() as world:
            pickle.loads(assignment.work)(world, heart)
    except KeyboardInterrupt as stop:
        cause = stop.cause if isinstance(stop, Stopped) else signal.SIGINT
        _leave(mailbox, kind="stopped", cause=str(stop), signal=cause, **_terms(stop))
    except Exception as error:
        if kind := next((name for each, name in _KINDS.items() if isinstance(error, each)), None):
            _leave(mailbox, kind=kind, cause=str(error))
        _leave(mailbox, kind="error", cause=traceback.format_exc(), is_echo=_is_lost_contact(error))
    # As multiprocessing does. gloo's threads may abort while an interpreter is torn down.
    atexit._run_exitfuncs()
    _exit(0)


def _terms(stop: KeyboardInterrupt) -> dict[str, float]:
    return {"flops_per_s": stop.flops_per_s} if isinstance(stop, LeftOut) else {}


def _leave(mailbox: Mailbox, **words: object) -> NoReturn:
    mailbox.post_last_words(time=time.monotonic(), **words)
    _exit(1)  # a normal exit could wait on a collective


def _exit(status: int) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _is_lost_contact(error: BaseException) -> bool:
    is_gloo = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return is_gloo or isinstance(error, dist.DistError)
