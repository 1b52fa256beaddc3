"""Each rank's time in each phase of a step, and the cause of a slowdown that it points to."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from paceline.health.detector import Floats

Cause = Literal["compute", "data", "gc"]


class Phases(NamedTuple):
    """Seconds in each phase of one step. Every field has shape (ranks,)."""

    data_s: Floats
    forward_s: Floats
    backward_s: Floats
    wait_s: Floats  # exposed communication, which includes waiting for peers
    optimizer_s: Floats
    gc_s: Floats
    work: Floats  # the FLOPs assigned to the rank

    @property
    def passes_s(self) -> Floats:
        return self.forward_s + self.backward_s

    @property
    def busy_s(self) -> Floats:
        return self.data_s + self.passes_s + self.optimizer_s + self.gc_s

    def stalls_s(self) -> tuple[Floats, Floats]:
        """Return each rank's data-loading and GC time beyond the median rank's."""
        middle = (len(self.work) - 1) // 2
        data, garbage = (
            np.maximum(each - np.partition(each, middle)[middle] * (len(each) > 1), 0)
            for each in (self.data_s, self.gc_s)
        )
        return data, garbage

    @property
    def paced_s(self) -> Floats:
        """The time that scales with the rank's work, and so excludes the optimizer's."""
        data, garbage = self.stalls_s()
        return self.passes_s + data + garbage


def cause_of(ranks: Sequence[int], recent: Sequence[Phases], factor: float) -> Cause:
    """Return why these ranks took `factor` times as long as they should in recent steps."""
    parts = [[x[[*ranks]].mean() for x in (*each.stalls_s(), each.paced_s)] for each in recent]
    data, garbage, paced = np.median(parts, 0)
    if max(data, garbage) < paced * (1 - 1 / factor) / 2:
        return "compute"
    return "data" if data > garbage else "gc"
