"""Turn a step log into facts, findings and charts."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from statistics import median

import numpy as np

from paceline.diagnose.arrays import Floats
from paceline.diagnose.findings import MIN_SHARE, Lines, Recording, Table, truncate
from paceline.diagnose.logs import anomalies
from paceline.diagnose.logs.anomalies import Slowdowns, SlowPeriod
from paceline.diagnose.logs.log import StepLog
from paceline.spec.units import counted, duration, runs_of

_MAX_FINDINGS, _MAX_TIMERS = 3, 12
_TRACE = (
    "A step log cannot say which rank or link it was. Look at the cluster's events for that time, "
    "and trace a few steps on all ranks if it happens again."
)
# Megatron's timers that measure waiting and are not sums of others, with a title and advice.
_WAITS = {
    r"(forward|backward)(-backward)?-(send|recv).*": (
        "Stages wait for each other",
        "Use more micro-batches or an interleaved schedule, and even out the stages.",
    ),
    r".*(all-reduce|reduce-scatter|all-gather|grads-sync)": (
        "Gradients and weights are communicated without overlap",
        "Overlap that with --overlap-grad-reduce and --overlap-param-gather. Waiting for a slow "
        "rank or stage shows here too.",
    ),
    r"batch-generator": (
        "Ranks wait for their data",
        "Raise --num-workers, or move the data to a local disk.",
    ),
}
_FAILURES = {
    "memory": (
        "The job ran out of memory",
        "Use smaller micro-batches, recompute or shard more. To see what held it, call "
        "torch.cuda.memory._record_memory_history() at the start and _dump_snapshot(path) on the "
        "error, and give that file.",
    ),
    "device": (
        "A GPU reported an error",
        "Look for an Xid in that machine's `dmesg`. If there is none, run with "
        "CUDA_LAUNCH_BLOCKING=1 to find the kernel.",
    ),
    "timeout": (
        "The job hung in a collective",
        "The rank that reports it is seldom the cause. Run with TORCH_FR_BUFFER_SIZE=2000 and "
        "TORCH_NCCL_DUMP_ON_TIMEOUT=1, and give all ranks' dumps.",
    ),
}


def explain(
    log: StepLog, out: Recording, marks: Sequence[tuple[float, str]] = (), when_slow: str = _TRACE
) -> None:
    """Analyse the log's loss, step times and failures. `when_slow` advises on a slow period."""
    log.choose_job()
    steps, times, is_timed = log.step_times()
    loss_steps, losses = log.series("loss")
    last = int(max([*steps[-1:], *loss_steps[-1:]], default=0))
    out.facts |= {"slow_periods": [], "loss_spikes": []}
    out.summary |= {"Steps": f"{last:,}"} if last else {}
    if len(losses):
        out.summary["Last loss"] = f"{losses[-1]:.4f}"
        _spikes(log, last, out)
        out.panels.append(Lines("Loss", "Step", "Loss", {"Loss": (loss_steps, losses)}, marks))
    if len(steps):
        pace = anomalies.find_slowdowns(steps, times, log.work(steps))
        _pace(pace, is_timed, when_slow, out)
        out.panels.append(_speed(log, (steps, times), pace, marks))
        if is_timed:
            out.facts["step_time_s"] = step_s = float(np.median(times))
            out.summary["Median step"] = duration(step_s)
            _timers(log, step_s, out)
    elif len(losses):
        out.add_finding(
            "The log has no step times",
            "It has only the loss, so slow periods cannot be found.",
            "Give the run's TensorBoard folder, or its console output with the progress bar.",
        )
    _sockets(log, out)
    _endings(log, last, out)
    out.warnings += [f"{out.name} {each}" for each in log.warnings]


def _speed(
    log: StepLog, times: tuple[Floats, Floats], pace: Slowdowns, marks: Sequence[tuple[float, str]]
) -> Lines:
    """Chart the throughput if the log has it, and otherwise the step time."""
    shaded = [(each.first_step, each.last_step) for each in pace.periods]
    if log.values.get("rate"):
        unit = "Tokens a second" if log.trainer in ("Paceline", "torchtitan") else "As logged"
        rates = {"Throughput": log.series("rate")}
        return Lines("Throughput", "Step", unit, rates, marks, shaded, is_from_zero=True)
    axes = "y" if times[1].max() > 5 * np.median(times[1]) else ""
    return Lines("Step time", "Step", "Seconds", {"Step time": times}, marks, shaded, log_axes=axes)


def _pace(pace: Slowdowns, is_timed: bool, advice: str, out: Recording) -> None:
    def lost(periods: Sequence[SlowPeriod]) -> tuple[float, str]:
        total = max(sum(each.lost for each in periods), 0)
        share = total / pace.total
        return share, f"{duration(total)}, or " * is_timed + f"{share:.1%} of the run"

    out.facts["slow_periods"] = [
        {
            "first_step": x.first_step,
            "last_step": x.last_step,
            "slowdown": x.slowdown,
            "lost_s": round(x.lost, 3) if is_timed else None,
        }
        for x in pace.periods
    ]
    out.facts["lasting_rises"] = [
        {"first_step": x.first_step, "slowdown": x.slowdown} for x in pace.rises
    ]
    out.facts["lost_share"] = round(lost([*pace.periods, *pace.stalls])[0], 4)
    if out.facts["lost_share"] >= 0.001:
        out.summary["Lost to slow steps"] = f"{out.facts['lost_share']:.1%}"
    worst = sorted(pace.periods, key=lambda each: -each.lost)
    for x in worst[:_MAX_FINDINGS]:
        share, words = lost([x])
        title = f"Steps {x.first_step:,} to {x.last_step:,} were {x.slowdown:.2f}x slow"
        out.add_finding(title, f"Against the normal step time, that cost {words}.", advice, share)
    if rest := worst[_MAX_FINDINGS:]:
        share, words = lost(rest)
        evidence = f"They began at {runs_of((x.first_step for x in rest), 6)}, and cost {words}."
        out.add_finding("Other periods were slow too", evidence, advice, share)
    _stalls([each.first_step for each in pace.stalls], *lost(pace.stalls), out)
    for rise in pace.rises[:1]:
        out.add_finding(
            f"Steps became slower at step {rise.first_step:,}, and stayed so",
            f"They have taken {rise.slowdown:.2f}x as long since, which comes to "
            f"{lost(pace.rises)[1]}.",
            "That is as it should be if the batch, the sequences or the model grew there. If not, "
            "compare the hosts and settings before and after, and trace a few steps on all ranks.",
        )


def _stalls(steps: list[int], share: float, cost: str, out: Recording) -> None:
    if not (steps and share >= MIN_SHARE / 2):
        return
    gaps = np.diff(steps)
    advice = "Look for saves, evaluations, garbage collection or a slow file system at those steps."
    if len(gaps) > 1 and (gaps == np.median(gaps)).mean() > 0.6:
        advice = (
            f"They come every {np.median(gaps):,.0f} steps, as saves and evaluations do: make "
            "those rarer, or save in the background."
        )
    title = f"{counted(len(steps), 'single step')} took over twice the usual time"
    out.add_finding(title, f"They are {runs_of(steps, 6)}, and cost {cost}.", advice, share)


def _spikes(log: StepLog, last_step: int, out: Recording) -> None:
    spikes = anomalies.find_spikes(*log.series("loss"))
    out.facts["loss_spikes"] = [asdict(each) for each in spikes]
    first_step = min(log.values["loss"])
    ends = [last_step if x.last_step is None else x.last_step for x in spikes]
    lengths = [end - x.first_step + 1 for end, x in zip(ends, spikes, strict=True)]
    longest_first = sorted(zip(lengths, spikes, strict=True), key=lambda each: -each[0])
    for length, spike in longest_first[:_MAX_FINDINGS]:
        peak = "a value that is not finite" if spike.peak is None else f"{spike.peak:.4g}"
        end = spike.last_step
        back = "never came back" if end is None else f"was back after step {end:,}"
        norm = log.values.get("grad_norm", {}).get(spike.first_step)
        others = f" It is one of {len(spikes):,} spikes." * (len(spikes) > _MAX_FINDINGS)
        out.add_finding(
            f"The loss spiked at step {spike.first_step:,}",
            f"It went from {spike.before:.4g} to {peak}, and {back}."
            + (f" The gradient's norm was {norm:.4g}." if norm else "")
            + others,
            "Look at the batches just before. If spikes recur or last, go back to a checkpoint, "
            "and lower the learning rate, warm up for longer or skip those batches.",
            length / (last_step - first_step + 1),
        )

    have_ended = all(x.last_step is not None for x in spikes)
    if have_ended and (climb := anomalies.find_climb(*log.series("loss"))):
        out.add_finding(
            f"The loss has been climbing since step {climb.first_step:,}",
            f"It has gone from {climb.before:.4g} to {climb.peak:.4g}.",
            "Unless the data changed there, go back to a checkpoint and lower the learning rate.",
            (last_step - climb.first_step) / (last_step - first_step + 1),
        )


def _timers(log: StepLog, step_s: float, out: Recording) -> None:
    timers = step_timers(log)
    out.facts["timers_ms"] = timers
    # Each timer may come from a different rank, so they cannot be added up.
    for pattern, (title, advice) in _WAITS.items():
        waits = {name: ms for name, ms in timers.items() if re.fullmatch(pattern, name)}
        if (share := max(waits.values(), default=0) / 1e3 / step_s) >= MIN_SHARE:
            parts = ", ".join(f"{name} {duration(ms / 1e3)}" for name, ms in [*waits.items()][:3])
            out.add_finding(title, f"In a step of {duration(step_s)}: {parts}.", advice, share)
    rows = [
        {"Timer": name, "Median": duration(ms / 1e3), "Of a step": f"{ms / 1e3 / step_s:.1%}"}
        for name, ms in [*timers.items()][:_MAX_TIMERS]
    ]
    out.panels.append(Table("Megatron's timers", rows, "Some include others."))


def step_timers(log: StepLog) -> dict[str, float]:
    """Return each timer's median ms, longest first, without setup, saving and evaluation."""
    names = (name for name in log.timers if not re.search("setup|checkpoint|eval", name))
    timers = {name: median(log.timers[name]) for name in names}
    return dict(sorted(timers.items(), key=lambda item: -item[1]))


def _sockets(log: StepLog, out: Recording) -> None:
    """Report a fallback to TCP sockets. On one node, NCCL names a network but does not use it."""
    spans_nodes = len(log.hosts) > 1 or "between nodes" in log.network
    out.facts["uses_sockets"] = "sockets" in log.network and spans_nodes
    if out.facts["uses_sockets"]:
        said = " ".join(f'"{log.network[x]}"' for x in ("reason", "sockets") if x in log.network)
        out.add_finding(
            "NCCL has fallen back to TCP sockets between nodes",
            f"{said} Sockets are often ten times slower than RDMA, but a log cannot say what that "
            "costs here.",
            "If the nodes have InfiniBand, RoCE or EFA, check `ibv_devinfo` inside the container, "
            "NCCL_IB_DISABLE, NCCL_IB_HCA and the network plugin.",
            0.5,
        )


def _endings(log: StepLog, last_step: int, out: Recording) -> None:
    for kind, line in log.failures.items():
        title, advice = _FAILURES[kind]
        evidence = f'The log says: "{truncate(line, 300)}"'
        out.add_finding(title, evidence, advice, 1, "memory" if kind == "memory" else "time")
    out.facts["failures"] = list(log.failures)
    out.facts["steps_taken_again"] = again = sum(reached - to for to, reached in log.restarts)
    if again:
        to, reached = log.restarts[0]
        out.add_finding(
            f"{counted(again, 'step')} had to be taken again",
            f"The log goes back {counted(len(log.restarts), 'time')}, first from step {reached:,} "
            f"to {to:,}.",
            "If those are restarts, save more often.",
            again / (again + last_step),
        )
