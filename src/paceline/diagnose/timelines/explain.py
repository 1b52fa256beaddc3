"""Find why a timeline of operations is slower than a balanced run.

Each pass's duration is factored into its model chunk's usual time, its worker's slowdown, a pause,
and a remainder due to its micro-batch. Each factor is then removed in turn.
"""

from collections.abc import Iterator

import numpy as np

from paceline.diagnose.arrays import Floats, Ints, group_indices, lower_median
from paceline.diagnose.findings import Gantt, HeatMap, Recording, Span
from paceline.diagnose.timelines.simulation import (
    BACKWARD,
    FORWARD,
    Operations,
    Simulation,
    by_chunk,
)
from paceline.diagnose.timelines.verdict import Cause, WhatIf, heat_map, report_causes
from paceline.spec.units import duration

_PASS, _STEP, _REPLICA, _CHUNK, _MICRO_BATCH = range(5)
_SUDDEN = 1.25  # a rise in one step or pass that its micro-batch cannot explain
_MIN_CORRELATION, _BEYOND_CHANCE = 0.7, 10


def explain(ops: Operations, out: Recording) -> None:
    simulation = Simulation(ops)
    rows = np.stack([by_chunk(ops, FORWARD), by_chunk(ops, BACKWARD)])
    lengths = simulation.lengths
    times, step_s = lengths[rows], simulation.step_s(lengths)
    usual, slowness, pauses = _factors(times)
    rest = times / (usual * slowness * pauses)
    rest /= rest.mean((_STEP, _REPLICA, _MICRO_BATCH), keepdims=True)

    def without(factor: Floats, others: Floats = lengths) -> float:
        changed = others.copy()
        changed[rows] = times / factor
        return simulation.step_s(changed)

    even_s = simulation.step_s(simulation.evened(np.ones(len(lengths), bool)))
    weights, is_gc = usual / usual.mean(_CHUNK, keepdims=True), ops.of("gc")
    correlation = float(np.nan_to_num(np.corrcoef(rest.reshape(2, -1))).ravel()[1])
    suspects: dict[Cause, WhatIf] = {
        "worker": WhatIf(*_worker(ops, rows, slowness), without(slowness)),
        "stage": WhatIf(*_stage(ops, rows, usual), without(weights)),
        "gc": WhatIf(
            "Workers pause at different times, as they do to collect garbage",
            f"{(pauses[0] > 1).mean():.1%} of forward passes, which Python drives, are far longer "
            f"than their backward passes explain, and marked collections take "
            f"{duration(lengths[is_gc].max(initial=0))} at most.",
            without(pauses, simulation.evened(is_gc)),
        ),
        "network": WhatIf(
            "Some transfers are far slower than the rest",
            "That is without any waiting for a late peer.",
            simulation.step_s(simulation.evened(simulation.is_transfer)),
        ),
    }
    is_by_length = correlation >= _MIN_CORRELATION
    suspects["sequence_lengths" if is_by_length else "noise"] = WhatIf(
        "Micro-batches differ in cost, as with uneven sequence lengths"
        if is_by_length
        else "Passes vary at random",
        f"A pass varies by {rest.std():.0%}, and a micro-batch's forward and backward passes have "
        f"a correlation of {correlation:.2f}.",
        without(rest),
    )
    _, steps, replicas, _, micro_batches = rows.shape
    out.summary = {
        "Replicas x stages": f"{replicas:,} x {len(np.unique(ops.stage)):,}",
        "Steps": f"{steps:,}, of {micro_batches:,} micro-batches",
        "A step": duration(step_s),
    }
    out.panels += [_heat(ops, rows, times), _schedule(ops, rows)]
    report_causes(step_s, even_s, suspects, out)
    out.timeline = lambda: _timeline(ops)


def _factors(times: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each chunk's usual time, each worker's slowdown per step, and each pass's pause."""
    in_each_step = times.mean(_MICRO_BATCH, keepdims=True)
    usual = lower_median(np.median(in_each_step, _STEP, keepdims=True), _REPLICA)
    middle = np.median(times, (_STEP, _MICRO_BATCH), keepdims=True)
    lasting = middle / lower_median(middle, _REPLICA)
    # Uneven micro-batches alone set replicas apart by some standard errors.
    samples = times.shape[_STEP] * times.shape[_MICRO_BATCH]
    spread = np.median(np.abs(times / middle - 1)) / np.sqrt(samples)
    lasting = np.where(lasting > 1 + _BEYOND_CHANCE * spread, lasting, 1)
    # A long document slows a micro-batch at all stages. A pause slows only forward passes.
    relative = (times / (usual * lasting)).min(_PASS, keepdims=True)
    in_step = relative.mean(_MICRO_BATCH, keepdims=True)
    is_throughout = (
        relative.min(_MICRO_BATCH, keepdims=True) > np.maximum(_SUDDEN, in_step / 1.1)
    ) & (times.shape[_MICRO_BATCH] > 3)
    sudden = np.where(is_throughout, in_step, in_step / lower_median(in_step, _CHUNK))
    slowness = lasting * np.where(sudden > _SUDDEN, sudden, 1)
    forward, backward = times / (usual * slowness)
    beyond = forward / backward / np.median(forward / backward, (0, 1, 3), keepdims=True)
    pauses = np.where((beyond > _SUDDEN) & (forward > _SUDDEN), beyond, 1)
    return usual, slowness, np.stack([pauses, np.ones_like(pauses)])


def _worker(ops: Operations, rows: Ints, slowness: Floats) -> tuple[str, str]:
    factors = slowness.mean((_PASS, _STEP, _MICRO_BATCH))
    row = rows[0, 0, :, :, 0].ravel()[factors.argmax()]
    return (
        f"Rank {ops.rank[row]} is slow",
        f"It is replica {ops.replica[row]} of stage {ops.stage[row]}, and its passes take "
        f"{factors.max():.2f}x as long as its peers'.",
    )


def _stage(ops: Operations, rows: Ints, usual: Floats) -> tuple[str, str]:
    stages, indices = np.unique(ops.stage[rows[0, 0, 0, :, 0]], return_inverse=True)
    loads = np.bincount(indices, usual.sum(_PASS).ravel())
    alone = " With one replica, a slow machine would look the same." * (rows.shape[_REPLICA] == 1)
    return (
        f"Stage {stages[loads.argmax()]} has more work than the others",
        f"A micro-batch takes it {duration(loads.max())}, and the mean stage "
        f"{duration(loads.mean())}.{alone}",
    )


def _heat(ops: Operations, rows: Ints, times: Floats) -> HeatMap:
    ranks, indices = np.unique(ops.rank[rows], return_inverse=True)
    steps = np.unique(ops.step)
    busy = np.zeros((len(ranks), len(steps)))
    np.add.at(busy, (indices.ravel(), steps.searchsorted(ops.step[rows]).ravel()), times.ravel())
    note = "Its time in passes, against that of the median rank and step."
    names = [f"Rank {rank}" for rank in ranks]
    return heat_map(steps.tolist(), names, busy / (np.median(busy) or 1), note)


def _schedule(ops: Operations, rows: Ints) -> Gantt:
    """Chart the slowest replica's passes in a median step."""
    busy = (ops.end - ops.start)[rows].sum((_PASS, _CHUNK, _MICRO_BATCH))
    step = np.argsort(busy.max(1))[len(busy) // 2]
    shown = rows[:, step, busy[step].argmax()]
    origin = ops.start[shown].min()
    spans = [
        Span(
            f"Stage {ops.stage[row]}",
            (ops.start[row] - origin) * 1e3,
            (ops.end[row] - origin) * 1e3,
            kind,
            str(place[-1]),
        )
        for kind, passes in zip(("forward", "backward"), shown, strict=True)
        for place, row in np.ndenumerate(passes)
    ]
    first = shown.ravel()[0]
    note = f"As measured in step {ops.step[first]:,}, on replica {ops.replica[first]}."
    return Gantt("The pipeline", spans, note)


def _timeline(ops: Operations) -> Iterator[tuple[str, Span]]:
    """Yield all operations. Each step's clock may restart, so the steps are laid end to end."""
    clock_s = 0.0
    for rows in group_indices(ops.step).values():
        since = clock_s - ops.start[rows].min()
        for row in rows:
            kind = ops.kinds[ops.kind[row]]
            lane = "passes" if kind in (FORWARD, BACKWARD) else kind
            start_ms, end_ms = (ops.start[row] + since) * 1e3, (ops.end[row] + since) * 1e3
            yield f"Rank {ops.rank[row]}", Span(lane, start_ms, end_ms, kind, kind)
        clock_s = ops.end[rows].max() + since
