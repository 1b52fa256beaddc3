"""Turn a memory snapshot into facts, findings and charts."""

from collections import Counter

import numpy as np

from paceline.diagnose.findings import Lines, Recording, Table, truncate
from paceline.diagnose.memory import snapshots
from paceline.diagnose.memory.snapshots import EARLIER, NO_STACK, Growth, History, call_site
from paceline.spec.units import counted, gib

_TOP = 10
_MIN_UNUSED_SHARE, _MIN_UNUSED_BYTES = 0.15, 1 << 26
_STEPS_AHEAD = 1000  # over which a leak is projected
_RECORD = (
    "Call torch.cuda.memory._record_memory_history() before the model is built, and "
    "torch.cuda.memory._dump_snapshot(path) after four or more steps."
)


def explain(history: History, out: Recording) -> None:
    # Among equal peaks, the last has the most allocations with a recorded stack.
    moment = int(np.flatnonzero(history.allocated == history.allocated.max())[-1])
    peak, reserved = int(history.allocated[moment]), int(history.reserved.max())
    sizes, counts = history.by_site(history.live_at(moment))
    growth = snapshots.find_growth(history)
    free = [x.size for segment in history.segments for x in segment.blocks if x.state == "inactive"]
    out.facts = {
        "peak_allocated_bytes": peak,
        "peak_reserved_bytes": reserved,
        "device": history.device,
        "held_at_peak": [
            {"site": site, "bytes": size, "count": counts[site]}
            for site, size in sizes.most_common(_TOP)
        ],
        "free_reserved_bytes": sum(free),
        "largest_free_block_bytes": max(free, default=0),
        "growth_bytes_per_step": growth and growth.bytes_per_step,
    }
    out.summary = {
        "Peak allocated": gib(peak),
        "Peak reserved": gib(reserved),
        "At the end": gib(int(history.allocated[-1])),
    }
    _out_of_memory(history, out)
    _peak(history, moment, sizes, out)
    _unused(history, peak, free, out)
    if growth:
        grown = growth.bytes_per_step
        out.summary["Growth a step"] = gib(grown) if grown else "none"
        _leak(history, growth, peak, out)
    rows = [
        {
            "Call site": truncate(site, 80),
            "Tensors": f"{counts[site]:,}",
            "Size": gib(size),
            "Of the peak": f"{size / max(peak, 1):.1%}",
        }
        for site, size in sizes.most_common(_TOP)
    ]
    out.panels = [_timeline(history, moment)] * bool(history.actions)
    out.panels.append(Table("What held the memory at its peak", rows))


def _out_of_memory(history: History, out: Recording) -> None:
    failures = [(n, each) for n, each in enumerate(history.actions) if each.action == "oom"]
    for moment, failure in failures[-1:]:
        used, reserved = int(history.allocated[moment]), int(history.reserved[moment])
        is_fragmented = reserved - used + failure.device_free >= failure.size
        out.add_finding(
            "Memory ran out" + ", though enough was free in scattered blocks" * is_fragmented,
            f"{call_site(failure.frames)} asked for {gib(failure.size)}. {gib(used)} was in use, "
            f"{gib(reserved - used)} more was reserved, and the device had "
            f"{gib(failure.device_free)} left.",
            _fragmentation_advice(history)
            if is_fragmented
            else "Use smaller micro-batches, recompute activations, or shard over more devices.",
            1,
            "memory",
        )


def _unused(history: History, peak: int, free: list[int], out: Recording) -> None:
    reserved = int(history.reserved.max())
    least = max(_MIN_UNUSED_SHARE * reserved, _MIN_UNUSED_BYTES)
    if history.actions and reserved - peak > least:
        out.add_finding(
            "The allocator holds much more than is ever in use",
            f"It reserves {gib(reserved)} for a peak of {gib(peak)}. At the end {gib(sum(free))} "
            f"is free in {counted(len(free), 'block')}, the largest of "
            f"{gib(max(free, default=0))}.",
            _fragmentation_advice(history),
            1 - peak / reserved,
            "memory",
        )


def _fragmentation_advice(history: History) -> str:
    if any(each.is_expandable for each in history.segments):
        return (
            "Keep shapes alike from step to step, and use fewer streams: each has its own blocks."
        )
    return "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and keep steps' shapes alike."


def _peak(history: History, moment: int, sizes: Counter[str], out: Recording) -> None:
    peak, live = max(int(history.allocated[moment]), 1), history.live_at(moment)
    if not history.actions:
        evidence = f"It shows only the {gib(peak)} that was in use when it was taken."
        title = "The snapshot has no history, so the true peak is unknown"
        return out.add_finding(title, evidence, _RECORD, of="memory")
    transient = live[history.died[live] <= len(history.actions)]
    transient_bytes = int(history.sizes[transient].sum())
    is_transient = transient_bytes > peak / 2
    sites = history.by_site(transient)[0] if is_transient else sizes
    top = "; ".join(f"{gib(size)} from {truncate(site)}" for site, size in sites.most_common(3))
    if is_transient:
        title = f"{transient_bytes / peak:.0%} of the peak comes and goes, as activations do"
        advice = "Recompute or fuse the operations at those lines, or use smaller micro-batches."
    else:
        title = f"{1 - transient_bytes / peak:.0%} of the peak is still held at the end"
        advice = (
            "If that is weights and their optimiser's state, shard, offload or train adapters. If "
            "it is a result or its gradient, such as logits, make that in chunks or drop it sooner."
        )
    if NO_STACK in top or EARLIER in top:
        advice += f" To see more stacks: {_RECORD[0].lower()}{_RECORD[1:]}"
    share = max(transient_bytes, peak - transient_bytes) / peak
    evidence = f"The peak is {gib(peak)}. The most: {top}."
    return out.add_finding(title, evidence, advice, share, "memory")


def _leak(history: History, growth: Growth, peak: int, out: Recording) -> None:
    if growth.bytes_per_step > 0:
        sites = history.by_site(growth.kept)[0].most_common(2)
        out.add_finding(
            f"Memory grows by {gib(growth.bytes_per_step)} with each step",
            f"Over {counted(len(growth.moments), 'step')}, what is never freed comes from "
            f"{' and '.join(truncate(site) for site, _ in sites)}. In {_STEPS_AHEAD:,} steps "
            f"that is {gib(_STEPS_AHEAD * growth.bytes_per_step)}.",
            "Something keeps those tensors, such as a list of losses. Keep .item() or "
            ".detach().cpu() instead.",
            _STEPS_AHEAD * growth.bytes_per_step / max(peak, 1),
            "memory",
        )


def _timeline(history: History, moment: int) -> Lines:
    seconds = history.seconds
    x = np.arange(len(history.allocated)) if seconds is None else seconds
    series = {
        "Allocated": (x, history.allocated / 2**30),
        "Reserved": (x, history.reserved / 2**30),
    }
    label = "Allocations and frees" if seconds is None else "Seconds"
    marks = [(float(x[moment]), "The peak")]
    return Lines("Memory", label, "GiB", series, marks=marks, is_from_zero=True)
