"""Turn a job's traces into findings: idle time, exposed communication, stragglers and kernels."""

import math
import re

import numpy as np

from paceline.diagnose.arrays import sum_by_key
from paceline.diagnose.findings import MIN_SHARE, Recording, truncate
from paceline.diagnose.traces.dependencies import Activity
from paceline.diagnose.traces.events import Kind
from paceline.diagnose.traces.job import TracedJob
from paceline.diagnose.traces.replay import Change
from paceline.spec.units import duration, named, scaled

_MIN_KERNEL_SHARE = 0.15  # of the critical path
_SMALL_MESSAGE_BYTES = 4e6
_NEARLY = 0.7  # a rank that causes this share of the worst rank's waiting is named with it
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
# cuBLAS, cuDNN and CUTLASS name the instruction, and rocBLAS its matrix instruction's shape.
_SCALAR = r"(?i)[sdh]gemm|[sh]cudnn|simt|ffma|convolve_sgemm|[dw]grad_(?:alg\d_)?engine|^Cijk_"
_TENSOR = r"[shi]884|1688|16816|tensorop|wmma|gmma|_MI\d+x|tf32"
_MISALIGNED = r"tensorop.*align[12]\b|wmma.*align[12]\b"
_WITHOUT_TENSOR_CORES = re.compile(r"\b(?:[KMP]\d{1,3}0?|GTX|TITAN Xp?)\b")


def default_changes(job: TracedJob) -> list[Change]:
    """Return the what-if changes that are replayed for every job."""
    changes = [Change("network", 2), Change("network", math.inf)] * bool(job.traffic)
    changes += [Change(f"op:{name}", 2) for name in [*_critical_operations(job)][:1]]
    if stragglers := _stragglers(job):
        changes.append(Change("rank", ranks=stragglers))
    return [*changes, Change("host", 2)]


def find_causes(job: TracedJob, steps_us: dict[Change, float], out: Recording) -> None:
    gains = {change: job.replay.gain(step_us) for change, step_us in steps_us.items()}
    _idle(job, out)
    _communication(job, gains, out)
    _straggler(job, gains, out)
    _host(job, gains, out)
    _matmuls(job, out)
    _top_operation(job, gains, out)
    if not job.is_on_gpu and (device := job.works[0].trace.device):
        out.add_finding(
            "The trace has no GPU events",
            f"The machine has {device}, but only the CPU was recorded, so these are its times.",
            "Record again with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA].",
        )


def _idle(job: TracedJob, out: Recording) -> None:
    for cause, (words, advice) in _IDLE.items():
        times = [each.idle_causes_us.get(cause, 0) for each in job.breakdowns]
        if (share := float(np.mean(times)) / job.span_us) >= MIN_SHARE:
            worst = int(np.argmax(times))
            where = f", and most on rank {job.ranks[worst]}: {duration(times[worst] / 1e6)}"
            out.add_finding(
                f"The {'GPU is' if job.is_on_gpu else 'cores are'} idle {words}",
                f"{duration(share * job.span_us / 1e6)} of {duration(job.span_us / 1e6)}"
                f"{where * (len(times) > 1)}.",
                advice,
                share,
            )


def _communication(job: TracedJob, gains: dict[Change, float], out: Recording) -> None:
    if not job.traffic or (share := gains[Change("network", math.inf)]) < MIN_SHARE:
        return
    top, exposed = job.traffic[0], job.mean("exposed_comm_us")
    size = f", of {scaled(top.mean_bytes, 'B')} each" if top.mean_bytes else ""
    rate = f" at a bus bandwidth of {top.bus_gb_per_s:.3g} GB/s" if top.bus_gb_per_s else ""
    advice = "Overlap it with computing, through prefetching or async_op, or send 16-bit values."
    is_small = 0 < (top.mean_bytes or 0) < _SMALL_MESSAGE_BYTES
    if is_small and top.kind not in ("send", "recv", "send_recv"):
        advice = "These messages are too small to fill a link: gather them into larger buckets."
    if not any((each.numbers >= 0).any() for each in job.collectives):
        advice += " This may be waiting for a slow peer: give the traces of all ranks to tell."
    out.add_finding(
        "Communication is not hidden behind computing",
        f"{duration(exposed / 1e6)} of {duration(job.mean('comm_us') / 1e6)} is exposed. Most is "
        f"{top.kind}{size}{rate}. In replay, a network twice as fast saves "
        f"{gains[Change('network', 2)]:.1%} of a step, and a free one {share:.1%}.",
        advice,
        share,
    )


def _stragglers(job: TracedJob) -> tuple[int, ...]:
    """Return the ranks that others wait for most. Their partners are also late, but less so."""
    caused = job.waiting_caused_us
    is_late = caused >= _NEARLY * caused.max()
    if is_late.all() or caused.max() < max(MIN_SHARE * job.span_us, 2 * caused[~is_late].mean()):
        return ()
    return tuple(job.ranks[index] for index in np.flatnonzero(is_late))


def _straggler(job: TracedJob, gains: dict[Change, float], out: Recording) -> None:
    if not (ranks := _stragglers(job)):
        return
    index, gain = int(job.waiting_caused_us.argmax()), gains[Change("rank", ranks=ranks)]
    own, peers = job.breakdowns[index], [x for x in job.breakdowns if x.rank not in ranks]
    shares = [np.divide((x.compute_us, x.idle_us), max(x.span_us, 1)) for x in (own, *peers)]
    computing, idling = shares[0] - np.median(shares[1:], 0)
    if computing > idling:
        how = f"It computes for {computing:.0%} more of the time than its peers"
        advice = "Check that it is given no more work, and then its clocks and temperature."
    else:
        how = f"It is idle for {idling:.0%} more of the time than its peers, so its host is late"
        advice = (
            "Look for a busy core, slow data, or work that only this rank does, such as logging."
        )
    hosts = {work.trace.host for work in job.works if work.trace.rank in ranks}
    where = "".join(f" on {host}" for host in hosts if host and len(hosts) == 1)
    out.add_finding(
        f"{named('rank', ranks).capitalize()}{where} make{'s' * (len(ranks) == 1)} the others wait",
        f"The median rank waited {duration(job.waiting_caused_us[index] / 1e6)} of "
        f"{duration(job.span_us / 1e6)} for rank {own.rank}. {how}. In replay, a step is "
        f"{gain:.1%} shorter if {Change('rank', ranks=ranks)}.",
        advice,
        gain,
    )


def _host(job: TracedJob, gains: dict[Change, float], out: Recording) -> None:
    """Report slow hosts. On other ranks, one late host shows as communication, not idle time."""
    if (gain := gains[Change("host", 2)]) > max(job.mean("idle_us") / job.span_us, MIN_SHARE):
        path = job.replay.critical_shares().items()
        on_host = ((job.ranks[tag.rank_index], x) for tag, x in path if tag.part == Activity.HOST)
        shares = sum_by_key(on_host)
        most = "".join(
            f" Rank {n}'s is {shares[n]:.0%} of the critical path." for n in [*shares][:1]
        )
        out.add_finding(
            "The hosts cannot keep the devices fed",
            f"In replay, a step is {gain:.1%} shorter if they are twice as fast.{most}",
            _IDLE["launching"][1],
            gain,
        )


def _matmuls(job: TracedJob, out: Recording) -> None:
    """Report matmuls and convolutions that miss the tensor cores, by their kernel names."""
    work = job.works[0]
    trace, kernels = work.trace, work.compute
    if not work.is_on_gpu or _WITHOUT_TENSOR_CORES.search(trace.device):
        return
    scalar = kernels[(trace.named(_SCALAR) & ~trace.named(_TENSOR))[kernels]]
    misaligned = kernels[trace.named(_MISALIGNED)[kernels]]
    scalar_us, misaligned_us = (float(work.lengths(each).sum()) for each in (scalar, misaligned))
    span_us, lost_us = max(job.breakdowns[0].span_us, 1e-3), scalar_us + misaligned_us
    if lost_us < MIN_SHARE * max(job.breakdowns[0].compute_us, 1e-3):
        return
    both = np.union1d(scalar, misaligned)
    has_shapes = trace.named(r"^aten::", Kind.HOST) & (trace.detail > 0)
    callers = work.enclosing(work.launch_times(both), has_shapes)
    details = np.where(callers >= 0, trace.detail[callers], 0)
    inputs = trace.details[np.bincount(details, work.lengths(both) * (details > 0)).argmax()]
    times = work.time_by_name(both)
    longest = max(times, key=times.__getitem__)
    shapes = " by ".join("x".join(map(str, each)) for each in inputs.shapes)
    given = f" The costliest inputs are {shapes} {inputs.dtype}".rstrip() + "." if shapes else ""
    if misaligned_us > scalar_us or inputs.dtype in ("Half", "BFloat16"):
        advice = "Pad their dimensions, such as the vocabulary, to multiples of 64."
    else:
        advice = 'Use bf16 autocast, or torch.set_float32_matmul_precision("high") for TF32.'
    out.add_finding(
        "Matmuls miss the tensor cores",
        f"On rank {work.trace.rank}, {duration(scalar_us / 1e6)} goes to kernels that do "
        f"not use them, and {duration(misaligned_us / 1e6)} to kernels for misaligned "
        f"shapes. The longest is {truncate(longest)}.{given}",
        advice + " Trace with record_shapes=True to see which they are." * (not shapes),
        lost_us / span_us,
    )


def _top_operation(job: TracedJob, gains: dict[Change, float], out: Recording) -> None:
    for name, share in [*_critical_operations(job).items()][:1]:
        if share >= _MIN_KERNEL_SHARE:
            gain = gains[Change(f"op:{name}", 2)]
            out.add_finding(
                f"One operation is {share:.0%} of the critical path",
                f"It is {truncate(name)}. In replay, twice its speed saves {gain:.1%} of a step.",
                "Tune or replace this one first: a fused kernel, fewer bits, or a better shape.",
                gain,
            )


def _critical_operations(job: TracedJob) -> dict[str, float]:
    path = job.replay.critical_shares().items()
    on_device = (Activity.COMPUTE, Activity.COPY)
    return sum_by_key((tag.name, share) for tag, share in path if tag.part in on_device)
