"""Find why a Paceline run is slower than a balanced one, from each rank's phase times."""

from dataclasses import dataclass

import numpy as np

from paceline.diagnose.arrays import Floats, Ints, lower_median
from paceline.diagnose.findings import Recording
from paceline.diagnose.timelines.verdict import Cause, WhatIf, heat_map, report_causes
from paceline.spec.cluster.layout import Layout
from paceline.spec.units import duration

PHASES = ("data", "forward", "backward", "wait", "optimizer", "gc")
_STEP, _STAGE, _PEER = range(3)


@dataclass(frozen=True)
class PhaseTimes:
    steps: Ints
    step_s: Floats
    seconds: dict[str, Floats]  # the seconds of each phase, of shape (steps, ranks)
    flops: Floats

    @property
    def passes_s(self) -> Floats:
        return self.seconds["forward"] + self.seconds["backward"]


def explain(phases: PhaseTimes, layout: Layout, micro_batches: int, out: Recording) -> None:
    """Estimate the gain from removing each cause. Arrays are (steps, stages, ranks per stage)."""
    shape = (len(phases.steps), layout.pp, layout.stage_ranks)
    given = (phases.passes_s, phases.seconds["data"], phases.seconds["gc"], phases.flops)
    passes, data, garbage, flops = (each.reshape(shape) for each in given)
    work = np.maximum(flops, 1)
    # A rank with almost no work still pays fixed costs, which must not count as slowness.
    has_work = work > work.mean(_PEER, keepdims=True) / 8
    paces = np.where(has_work, passes / work, np.inf)
    usual = lower_median(np.where(has_work, paces, paces.min(_PEER, keepdims=True)), _PEER)
    slowness = np.where(has_work, np.maximum(paces / np.maximum(usual, 1e-30), 1), 1)
    stalls, pauses = (np.maximum(x - lower_median(x, _PEER), 0) for x in (data, garbage))

    def seconds(passes_s: Floats, beside_s: Floats) -> float:
        """Return the step time: one micro-batch crosses all stages, the rest pay the slowest."""
        each = passes_s / micro_batches
        pipeline = each.max(_STAGE) * (micro_batches - 1) + each.sum(_STAGE)
        return float((pipeline + beside_s.max(_STAGE)).max(1).mean())

    step_s, measured = float(phases.step_s.mean()), seconds(passes, stalls + pauses)

    def changed(passes_s: Floats, beside_s: Floats = stalls + pauses) -> float:
        """Return the mean step with these times, keeping what the formula does not explain."""
        return max(step_s - measured + seconds(passes_s, beside_s), step_s / 100)

    healthy = passes / slowness
    loads = np.maximum(healthy.mean((_STEP, _PEER), keepdims=True), 1e-12)
    assigned = work / work.mean(_PEER, keepdims=True)
    lost = (passes - healthy + stalls).mean(_STEP).ravel()
    rank = int(lost.argmax())
    is_data = stalls.mean(_STEP).ravel()[rank] > lost[rank] / 2
    is_singled_out = lost[rank] > 2 * np.median(np.delete(lost, rank))
    suspects: dict[Cause, WhatIf] = {
        "worker" if is_singled_out else "noise": WhatIf(
            f"Rank {rank} is slow{' in reading its data' * bool(is_data)}"
            if is_singled_out
            else "Ranks' speeds vary at random",
            f"Rank {rank} takes {duration(lost[rank])} longer over a mean step than its peers "
            "would for the same work.",
            changed(healthy, pauses),
        ),
        "sequence_lengths": WhatIf(
            "Ranks get uneven work, since examples differ in length",
            f"In a mean step the busiest has {assigned.max((_STAGE, _PEER)).mean():.2f}x the mean "
            "rank's operations.",
            changed(np.where(has_work, passes / assigned, usual * work / assigned)),
            "Raise --batch-size or lower --seq-len, so that there are more and smaller examples "
            "to distribute.",
        ),
        "gc": WhatIf(
            "Ranks take different times to collect garbage",
            f"The longest collection took {duration(garbage.max())}.",
            changed(passes, stalls),
            "Look for objects that pile up on that rank.",
        ),
    }
    if layout.pp > 1:
        suspects["stage"] = WhatIf(
            f"Stage {loads.argmax()} has more work than the others",
            f"Its passes take {duration(loads.max())} a step, and the mean stage's "
            f"{duration(loads.mean())}.",
            changed(passes * loads.mean() / loads),
            "Give each rank more stages with --set parallel.stages_per_rank, so that layers can be "
            "shared out more finely.",
        )
    note = "Its time for its work, against what is usual for its stage."
    level = np.where(has_work, paces / np.median(usual, _STEP, keepdims=True).clip(1e-30), 1)
    delays = (stalls + pauses) / np.maximum(healthy, 1e-9) * has_work
    ratios = (level + delays).reshape(shape[0], -1).T
    names = [f"Rank {rank}" for rank in range(layout.devices)]
    out.panels.append(heat_map(phases.steps.tolist(), names, ratios, note))
    even = np.broadcast_to(healthy.mean((_STAGE, _PEER), keepdims=True), shape)
    report_causes(step_s, min(changed(even, np.zeros(shape)), step_s), suspects, out)
