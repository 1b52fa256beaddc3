"""The errors that are shown without a traceback, and help with wording them."""

import difflib
import importlib.util
import signal
from collections.abc import Iterable

from paceline.spec.credentials import without_credentials


class _Worded(Exception):
    def __str__(self) -> str:
        return without_credentials(super().__str__())


class UserError(_Worded):
    """A mistake in the input. The message names the file, line or setting, and the way out."""


class Unsupported(UserError):
    """A valid config asks for maths that Paceline's decoder lacks, and transformers may have."""


class RunError(_Worded):
    """A run that started well and could not go on. The message holds the cause."""


class CheckpointError(RunError):
    """A checkpoint could not be written or read."""


class TryAgain(RunError):
    """The workers must start anew, and have left in the run folder what to do differently."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or a signal ended the run. Like Ctrl-C itself, `except Exception` lets it pass."""

    def __init__(self, cause: signal.Signals | None, message: str = "") -> None:
        super().__init__(message)
        self.cause = cause
        """None if it was another worker that got the signal."""


class Quarantined(Stopped):
    """The job goes on without this worker's node, which is slow."""

    def __init__(self, flops_per_s: float) -> None:
        super().__init__(None, "This node is left out.")
        self.flops_per_s = flops_per_s
        """What its devices must reach before it returns; 0 if no probe showed the fault."""


def suggest(name: str, choices: Iterable[str], most: int = 1) -> str:
    """A sentence that offers the choices nearest to `name`, or else all of them."""
    options = sorted(choices)
    nearest = " or ".join(difflib.get_close_matches(name[:200].lower(), options, n=most))
    return f"Did you mean {nearest}?" if nearest else f"The choices are: {', '.join(options)}."


def require_extra(extra: str, purpose: str, package: str | None = None) -> None:
    """Refuse with the install command unless the package, by default of the same name, is there."""
    if importlib.util.find_spec(package := package or extra) is None:
        raise UserError(
            f"{purpose} needs the {package} package. Install it with `pip install {package}`, "
            f"or install Paceline with its [{extra}] extra."
        )
