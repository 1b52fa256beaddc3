"""The findings in a job's traces."""

import math

import numpy as np

from paceline.diagnose.arrays import totals
from paceline.diagnose.findings import LEAST_SHARE, Recording, short
from paceline.diagnose.traces.dependencies import Part
from paceline.diagnose.traces.job import Job
from paceline.diagnose.traces.matmuls import tensor_core_misses
from paceline.diagnose.traces.replay import Change
from paceline.spec.units import duration, named, scaled

_LEAST_KERNEL_SHARE = 0.15  # of the critical path
_SMALL_MESSAGE_BYTES = 4e6
_NEARLY = 0.7  # of the waiting that the worst rank causes, for another to be named with it
_IDLE = {
    "data": (
        "while the host loads data",
        "Give the loader more workers and pin_memory=True, or prepare the data ahead of time.",
    ),
    "gc": (
        "while Python collects garbage",
        "Call gc.disable(), and collect on all ranks at the same step.",
    ),
    "compiling": (
        "while kernels are compiled or loaded",
        "Trace later steps. If it goes on, TORCH_LOGS=recompiles names the shape that changes.",
    ),
    "allocating": (
        "while memory is allocated or freed",
        "Trace later steps. If it goes on, drop any empty_cache(), and set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    "copying": (
        "while the host copies memory",
        "Copy from pinned memory with non_blocking=True, and read results back less often.",
    ),
    "optimizer": (
        "while the host runs the optimiser",
        "Use a fused optimiser, as with fused=True.",
    ),
    "synchronising": (
        "after the host has waited for it",
        "Take .item(), .cpu() and boolean indexing out of the step. "
        'torch.cuda.set_sync_debug_mode("warn") shows where they are.',
    ),
    "launching": (
        "because the host launches kernels too slowly",
        "Use larger micro-batches, torch.compile or CUDA graphs. The profiler slows the host too: "
        "trace without stacks and shapes to see how much of this is left.",
    ),
    "between kernels": (
        "between short kernels",
        "Fuse them with torch.compile, or replay them as a CUDA graph.",
    ),
    "queued": (
        "though work is queued",
        "The profiler may have missed kernels, as those of a CUDA graph, or another process "
        "has the GPU. Check nvidia-smi, and record with Nsight Systems.",
    ),
    "python": (
        "between operators",
        "Use larger micro-batches or torch.compile. Trace with with_stack=True to see what "
        "Python does.",
    ),
}


def standing_changes(job: Job) -> list[Change]:
    """Those that are tried on every job."""
    changes = [Change("network", 2), Change("network", math.inf)] * bool(job.traffic)
    changes += [Change(f"op:{name}", 2) for name in [*_critical_operations(job)][:1]]
    if laggards := _laggards(job):
        changes.append(Change("rank", ranks=laggards))
    return [*changes, Change("host", 2)]


def find_causes(job: Job, steps_us: dict[Change, float], into: Recording) -> None:
    gains = {change: job.replay.gain(step_us) for change, step_us in steps_us.items()}
    _idle(job, into)
    _communication(job, gains, into)
    _laggard(job, gains, into)
    _host(job, gains, into)
    _matmuls(job, into)
    _top_operation(job, gains, into)
    if not job.is_on_gpu and (device := job.works[0].trace.device):
        into.find(
            "The trace has no GPU events",
            f"The machine has {device}, but only the CPU was recorded, so these are its times.",
            "Record again with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA].",
        )


def _idle(job: Job, into: Recording) -> None:
    for cause, (words, advice) in _IDLE.items():
        times = [each.idle_causes_us.get(cause, 0) for each in job.breakdowns]
        if (share := float(np.mean(times)) / job.span_us) >= LEAST_SHARE:
            worst = int(np.argmax(times))
            where = f", and most on rank {job.ranks[worst]}: {duration(times[worst] / 1e6)}"
            into.find(
                f"The {'GPU is' if job.is_on_gpu else 'cores are'} idle {words}",
                f"{duration(share * job.span_us / 1e6)} of {duration(job.span_us / 1e6)}"
                f"{where * (len(times) > 1)}.",
                advice,
                share,
            )


def _communication(job: Job, gains: dict[Change, float], into: Recording) -> None:
    if not job.traffic or (share := gains[Change("network", math.inf)]) < LEAST_SHARE:
        return
    top, exposed = job.traffic[0], job.mean("exposed_comm_us")
    size = f", of {scaled(top.mean_bytes, 'B')} each" if top.mean_bytes else ""
    rate = f" at a bus bandwidth of {top.bus_gb_per_s:.3g} GB/s" if top.bus_gb_per_s else ""
    advice = "Overlap it with computing, through prefetching or async_op, or send 16-bit values."
    if (
        top.kind not in ("send", "recv", "send_recv")
        and 0 < (top.mean_bytes or 0) < _SMALL_MESSAGE_BYTES
    ):
        advice = "These messages are too small to fill a link: gather them into larger buckets."
    if not any((each.numbers >= 0).any() for each in job.collectives):
        advice += " This may be waiting for a slow peer: give the traces of all ranks to tell."
    into.find(
        "Communication is not hidden behind computing",
        f"{duration(exposed / 1e6)} of {duration(job.mean('comm_us') / 1e6)} is exposed. Most is "
        f"{top.kind}{size}{rate}. In replay, a network twice as fast saves "
        f"{gains[Change('network', 2)]:.1%} of a step, and a free one {share:.1%}.",
        advice,
        share,
    )


def _laggards(job: Job) -> tuple[int, ...]:
    """A slow rank's partners are late too where they meet other groups, but less so."""
    caused = job.waiting_caused_us
    is_late = caused >= _NEARLY * caused.max()
    if is_late.all() or caused.max() < max(LEAST_SHARE * job.span_us, 2 * caused[~is_late].mean()):
        return ()
    return tuple(job.ranks[place] for place in np.flatnonzero(is_late))


def _laggard(job: Job, gains: dict[Change, float], into: Recording) -> None:
    if not (ranks := _laggards(job)):
        return
    place, gain = int(job.waiting_caused_us.argmax()), gains[Change("rank", ranks=ranks)]
    own, peers = job.breakdowns[place], [x for x in job.breakdowns if x.rank not in ranks]
    shares = [np.divide((x.compute_us, x.idle_us), max(x.span_us, 1)) for x in (own, *peers)]
    computing, idling = shares[0] - np.median(shares[1:], 0)
    if computing > idling:
        how = f"It computes for {computing:.0%} more of the time than its peers"
        advice = "Check that it is dealt no more work, and then its clocks and temperature."
    else:
        how = f"It is idle for {idling:.0%} more of the time than its peers, so its host is late"
        advice = (
            "Look for a busy core, slow data, or work that only this rank does, such as logging."
        )
    hosts = {work.trace.host for work in job.works if work.trace.rank in ranks}
    where = "".join(f" on {host}" for host in hosts if host and len(hosts) == 1)
    into.find(
        f"{named('rank', ranks).capitalize()}{where} make{'s' * (len(ranks) == 1)} the others wait",
        f"The median rank waited {duration(job.waiting_caused_us[place] / 1e6)} of "
        f"{duration(job.span_us / 1e6)} for rank {own.rank}. {how}. In replay, a step is "
        f"{gain:.1%} shorter if {Change('rank', ranks=ranks)}.",
        advice,
        gain,
    )


def _host(job: Job, gains: dict[Change, float], into: Recording) -> None:
    """One late host shows on the other ranks as communication, and not as idle time."""
    if (gain := gains[Change("host", 2)]) > max(job.mean("idle_us") / job.span_us, LEAST_SHARE):
        path = job.replay.critical_shares().items()
        shares = totals((job.ranks[tag.place], x) for tag, x in path if tag.part == Part.HOST)
        most = "".join(
            f" Rank {n}'s is {shares[n]:.0%} of the critical path." for n in [*shares][:1]
        )
        into.find(
            "The hosts cannot keep the devices fed",
            f"In replay, a step is {gain:.1%} shorter if they are twice as fast.{most}",
            _IDLE["launching"][1],
            gain,
        )


def _matmuls(job: Job, into: Recording) -> None:
    work = job.works[0]
    if (misses := tensor_core_misses(work)) is None:
        return
    span_us, inputs = max(job.breakdowns[0].span_us, 1e-3), misses.inputs
    lost_us = misses.scalar_us + misses.misaligned_us
    if lost_us < LEAST_SHARE * max(job.breakdowns[0].compute_us, 1e-3):
        return
    shapes = " by ".join("x".join(map(str, each)) for each in inputs.shapes)
    given = f" The dearest inputs are {shapes} {inputs.dtype}".rstrip() + "." if shapes else ""
    if misses.misaligned_us > misses.scalar_us or inputs.dtype in ("Half", "BFloat16"):
        advice = "Pad their dimensions, such as the vocabulary, to multiples of 64."
    else:
        advice = 'Use bf16 autocast, or torch.set_float32_matmul_precision("high") for TF32.'
    into.find(
        "Matmuls miss the tensor cores",
        f"On rank {work.trace.rank}, {duration(misses.scalar_us / 1e6)} goes to kernels that do "
        f"not use them, and {duration(misses.misaligned_us / 1e6)} to kernels for misaligned "
        f"shapes. The longest is {short(misses.kernel)}.{given}",
        advice + " Trace with record_shapes=True to see which they are." * (not shapes),
        lost_us / span_us,
    )


def _top_operation(job: Job, gains: dict[Change, float], into: Recording) -> None:
    for name, share in [*_critical_operations(job).items()][:1]:
        if share >= _LEAST_KERNEL_SHARE:
            gain = gains[Change(f"op:{name}", 2)]
            into.find(
                f"One operation is {share:.0%} of the critical path",
                f"It is {short(name)}. In replay, a step is {gain:.1%} shorter at twice its speed.",
                "Tune or replace this one first: a fused kernel, fewer bits, or a better shape.",
                gain,
            )


def _critical_operations(job: Job) -> dict[str, float]:
    path = job.replay.critical_shares().items()
    return totals((tag.name, share) for tag, share in path if tag.part in (Part.COMPUTE, Part.COPY))
