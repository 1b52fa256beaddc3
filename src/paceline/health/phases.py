"""Where each rank's time went in a step, and what that says of a slow one."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from paceline.health.change_points import Floats

Cause = Literal["compute", "data", "gc"]


class Phases(NamedTuple):
    """Each has an entry for each rank."""

    data_s: Floats
    forward_s: Floats
    backward_s: Floats
    wait_s: Floats
    """In communication that the rank's work did not hide, and so also for its peers."""
    optimizer_s: Floats
    gc_s: Floats
    work: Floats
    """The operations that the rank was dealt."""

    @property
    def passes_s(self) -> Floats:
        return self.forward_s + self.backward_s

    @property
    def busy_s(self) -> Floats:
        return self.data_s + self.passes_s + self.optimizer_s + self.gc_s

    def stalls_s(self) -> tuple[Floats, Floats]:
        """In reading data and in collecting garbage, beyond what all ranks share."""
        middle = (len(self.work) - 1) // 2
        data, garbage = (
            np.maximum(each - np.partition(each, middle)[middle] * (len(each) > 1), 0)
            for each in (self.data_s, self.gc_s)
        )
        return data, garbage

    @property
    def paced_s(self) -> Floats:
        """What goes with the work. The update does not, and would make small hands seem slow."""
        data, garbage = self.stalls_s()
        return self.passes_s + data + garbage


def cause_of(ranks: Sequence[int], recent: Sequence[Phases], factor: float) -> Cause:
    """Of the extra time in these steps, if the ranks took `factor` times as long as they should."""
    parts = [[x[[*ranks]].mean() for x in (*each.stalls_s(), each.paced_s)] for each in recent]
    data, garbage, paced = np.median(parts, 0)
    if max(data, garbage) < paced * (1 - 1 / factor) / 2:
        return "compute"
    return "data" if data > garbage else "gc"
