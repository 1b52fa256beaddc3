"""Start a new run from a step of another."""

import os
from collections.abc import Mapping
from typing import Any

from paceline.spec.errors import UserError
from paceline.spec.settings.run_file import FIELDS, PLANNED, override, with_overrides
from paceline.spec.settings.sections import RunSettings

_THE_PARENTS_OWN = ("output.dir", "output.profile", "output.prometheus", "checkpoint.dir")


def fork_settings(
    run: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    step: int | str | None = None,
) -> RunSettings:
    """The settings of a new run that continues this one from a step, the "best", or the last.

    `overrides` must give `output.dir`, and may change whatever leaves the tensors' shapes alone.
    """
    from paceline.checkpoint.finding import find_checkpoint
    from paceline.checkpoint.run_state import RunState

    checkpoint = find_checkpoint(os.fspath(run), step)
    if (state := RunState.of(checkpoint)) is None:
        raise UserError(f"{checkpoint.name} is not of a Paceline run, so it cannot be forked.")
    freed = {name: FIELDS[name].default for name in (*_THE_PARENTS_OWN, *PLANNED)}
    settings = override(state.settings, freed | {"checkpoint.fork_from": checkpoint.name})
    return with_overrides(settings, overrides or {})
