"""`python -m paceline.launch.worker MODULE FUNCTION FOLDER`: one of the launcher's workers."""

import ctypes
import importlib
import os
import signal
import sys
import traceback
from pathlib import Path

from paceline.runtime.world import join_world
from paceline.spec.errors import RunError, UserError
from paceline.spec.run_folder import RunFolder

_PR_SET_PDEATHSIG = 1


def main(module: str, function: str, folder: RunFolder) -> None:
    if sys.platform == "linux":  # end with the launcher, even if that is killed outright
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        with join_world() as world:
            getattr(importlib.import_module(module), function)(folder, world)
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)
    except Exception as error:
        # One failure makes its peers fail too. The launcher shows only the first.
        is_worded = isinstance(error, UserError | RunError)
        cause = str(error) if is_worded else traceback.format_exc()
        folder.record_event("worker_failed", rank=int(os.environ["RANK"]), cause=cause)
        os._exit(1)  # a normal exit could wait on a collective


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], RunFolder(Path(sys.argv[3])))
