"""Show each new way in which a reward fails, and stop the run for one that never works."""

import logging
from collections import Counter
from collections.abc import Sequence

from paceline.rl.episodes import Group
from paceline.rl.scoring import ENVIRONMENT
from paceline.spec.errors import RunError
from paceline.spec.run_folder import RunFolder

logger = logging.getLogger(__name__)

_MOST_SHOWN = 10
# The prompts in a row on which all of a function's calls may fail: from the start, and later.
_MOST_AT_FIRST, _MOST_LATER = 4, 64


class FailureWatch:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._shown = folder, set[tuple[str, str]]()
        self._failed_prompts, self._has_worked = Counter[str](), set[str]()
        self._unscored_prompts = 0

    def check(self, groups: Sequence[Group], step: int, is_last: bool = False) -> None:
        episodes = [episode for group in groups for episode in group.episodes]
        failures = {name: text for each in episodes for name, text in each.failures.items()}
        working = {name for each in episodes for name in each.rewards}
        working |= {ENVIRONMENT for each in episodes if ENVIRONMENT not in each.failures}
        self._has_worked |= working
        for name in working:
            self._failed_prompts[name] = 0
        for name in failures.keys() - working:
            self._failed_prompts[name] += len(groups)
            most = _MOST_LATER if name in self._has_worked else 1 if is_last else _MOST_AT_FIRST
            if (count := self._failed_prompts[name]) >= most:
                raise RunError(
                    f"{_called(name)} failed on every sample of {count} prompts in a row, so the "
                    f"run stops.\n{failures[name]}"
                )
        for name, text in (each for episode in episodes for each in episode.failures.items()):
            self._show(name, text, step)
        if not failures and all(x is None for each in episodes for x in each.rewards.values()):
            self._unscored_prompts += len(groups)
        else:
            self._unscored_prompts = -(2**62)
        if self._unscored_prompts >= (1 if is_last else _MOST_AT_FIRST):
            raise RunError(
                "No reward applies to any sample, so the run stops. The built-in ones need an "
                "answer column, which --set data.columns.completion=NAME names."
            )

    def _show(self, name: str, text: str, step: int) -> None:
        kind = name, text.rpartition("\n")[2].partition(":")[0]
        if kind not in self._shown and len(self._shown) < _MOST_SHOWN:
            self._shown.add(kind)
            logger.warning("%s failed on a sample, which is left out.\n%s", _called(name), text)
            cause = f"{name}: {text.splitlines()[-1]}"
            self._folder.record_event("reward_failed", step=step, cause=cause, traceback=text)


def _called(name: str) -> str:
    return "The environment" if name == ENVIRONMENT else f"The reward {name}"
