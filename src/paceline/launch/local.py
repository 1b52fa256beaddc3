"""Start a run's workers on this machine, through PyTorch's elastic launcher."""

import logging
import signal
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from paceline.runtime.world import World, require_gpus
from paceline.spec.errors import RunError
from paceline.spec.run_folder import RunFolder

_HANDLED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def launch_workers(
    work: Callable[[RunFolder, World], None], folder: RunFolder, workers: int
) -> None:
    """Call `work` in so many new processes. If one fails, all are stopped."""
    require_gpus(workers)
    arguments = (work.__module__, work.__name__, str(folder.path))
    with tempfile.TemporaryDirectory(prefix="paceline-") as logs, _contained():
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=workers,
            logs_specs=DefaultLogsSpecs(logs),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            rdzv_configs={"is_host": True},
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        try:
            # -P keeps the user's own files, such as a tokenizers.py, off the workers' import path.
            elastic_launch(config, sys.executable)("-P", "-m", "paceline.launch.worker", *arguments)
        except ChildFailedError as error:
            raise RunError(_first_cause(folder, error.failures)) from None
        except SignalException as stop:
            if stop.sigval == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise RunError(f"The run was stopped by {stop.sigval.name}.") from None


def _first_cause(folder: RunFolder, failures: Mapping[int, ProcessFailure]) -> str:
    recorded = folder.events("worker_failed")
    for rank, failure in failures.items():
        # The launcher itself ends the survivors with SIGTERM.
        if failure.exitcode < 0 and (failure.exitcode != -signal.SIGTERM or not recorded):
            hint = " The machine may be out of memory." * (failure.exitcode == -signal.SIGKILL)
            return f"Rank {rank} was killed by {failure.signal_name()}.{hint}"
    if recorded:
        first = min(recorded, key=lambda event: event["time"])
        return f"Rank {first['rank']} failed: {first['cause'].strip()}"
    rank, failure = next(iter(failures.items()))
    return f"Rank {rank} ended with exit status {failure.exitcode}."


@contextmanager
def _contained() -> Iterator[None]:
    """Keep the launcher from logging failures a second time, or leaving its signal handlers."""
    handlers = {each: signal.getsignal(each) for each in _HANDLED_SIGNALS}
    logger = logging.getLogger("torch.distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
        for each, handler in handlers.items():
            if signal.getsignal(each) != handler:
                signal.signal(each, handler)
