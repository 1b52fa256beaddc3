"""The files in which a worker leaves its pulse, and its last words, for its node's launcher."""

import dataclasses
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.runtime.heartbeat import Pulse

_PULSE_BYTES = 16384


@dataclass(frozen=True)
class Mailbox:
    path: Path

    def open(self) -> int:
        return os.open(self.path.with_suffix(".pulse"), os.O_WRONLY | os.O_CREAT, 0o600)

    def post_pulse(self, descriptor: int, pulse: Pulse) -> None:
        """Always over the same blocks, so that it still works once the disk is full."""
        with suppress(OSError):
            os.pwrite(descriptor, json.dumps(vars(pulse)).encode().ljust(_PULSE_BYTES), 0)

    def pulse(self) -> Pulse | None:
        """None before the first, and if it is caught in mid-write."""
        content = self._read(".pulse")
        names = {each.name for each in dataclasses.fields(Pulse)}
        return Pulse(**content) if content.keys() == names else None

    def post_last_words(self, **words: Any) -> None:
        with suppress(OSError):
            self.path.with_suffix(".last").write_text(json.dumps(words))

    def last_words(self) -> dict[str, Any]:
        return self._read(".last")

    def _read(self, suffix: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.path.with_suffix(suffix).read_bytes()))
        except (OSError, ValueError):
            return {}
