"""Log each new kind of reward failure, and stop the run if a reward never works."""

import logging
from collections.abc import Sequence

from paceline.rl.episodes import Group
from paceline.rl.scoring import ENVIRONMENT
from paceline.spec.errors import RunError
from paceline.spec.run.folder import RunFolder
from paceline.spec.units import counted

logger = logging.getLogger(__name__)

_MOST_SHOWN = 10
# The prompts in a row on which all of a function's calls may fail: from the start, and later.
_MOST_AT_FIRST, _MOST_LATER = 4, 64


class FailureWatch:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._shown = folder, set[tuple[str, str]]()
        self._prompts, self._has_applied = 0, False
        self._worked_at: dict[str, int] = {}
        """For each function, the number of prompts that had been seen when it last succeeded."""

    def check(self, groups: Sequence[Group], step: int, is_last: bool = False) -> None:
        episodes = [episode for group in groups for episode in group.episodes]
        self._prompts += len(groups)
        is_overdue = is_last or self._prompts >= _MOST_AT_FIRST
        working = {name for each in episodes for name in each.rewards}
        working |= {ENVIRONMENT for each in episodes if ENVIRONMENT not in each.failures}
        self._worked_at |= dict.fromkeys(working, self._prompts)
        for name, text in (each for episode in episodes for each in episode.failures.items()):
            count = self._prompts - self._worked_at.get(name, 0)
            if count >= _MOST_LATER if name in self._worked_at else is_overdue:
                raise RunError(
                    f"{_called(name)} failed on every sample of {counted(count, 'prompt')} in a "
                    f"row, so the run stops.\n{text}"
                )
            self._show(name, text, step, "a sample, which is left out")
        for name, text in (each for group in groups for each in group.group_failures.items()):
            self._show(name, text, step, "a whole group, and so scored each sample by itself")
        self._has_applied |= any(x is not None for each in episodes for x in each.rewards.values())
        if is_overdue and not self._has_applied:
            raise RunError(
                "No reward has applied to any sample, so the run stops. The built-in ones need an "
                "answer column, which --set data.columns.completion=NAME names."
            )

    def _show(self, name: str, text: str, step: int, what: str) -> None:
        kind = name, text.rpartition("\n")[2].partition(":")[0]
        if kind not in self._shown and len(self._shown) < _MOST_SHOWN:
            self._shown.add(kind)
            logger.warning("%s failed on %s.\n%s", _called(name), what, text)
            cause = f"{name}: {text.splitlines()[-1]}"
            self._folder.record_event("reward_failed", step=step, cause=cause, traceback=text)


def _called(name: str) -> str:
    return "The environment" if name == ENVIRONMENT else f"The reward {name}"
