"""How well and how quickly slow ranks are found, in simulation on recorded noise.

Each rank's time in each step is drawn by itself from one real job's. Usage:

    python -m benchmarks.detection [--cases 1000]
"""

import argparse
import gc
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks import recorded
from benchmarks.harness import SHARED, print_rows
from paceline.health import probes
from paceline.health.monitor import HealthMonitor
from paceline.health.options import PipelineState, StepTimes
from paceline.health.phases import Phases
from paceline.health.probes import ProbeResults
from paceline.health.responder import Prices, Responder
from paceline.planner.pipeline.stages import split_stages
from paceline.spec.cluster.layout import Layout


def decision_times_s(layout: Layout, micro_batches: int, has_slow_link: bool) -> list[float]:
    """Of rank 0's whole work on each step, with a slow node from the tenth on."""
    random, ranks, times = np.random.default_rng(0), layout.devices, []
    watch = HealthMonitor(layout, 8, lambda *_: None)
    stages = tuple(split_stages([10] * 126, 10, layout.pp))
    pipeline = (
        PipelineState(stages, stages, True, None, [10] * 126, 10, 64, 16) if layout.pp > 1 else None
    )
    responder = Responder(
        watch, lambda *_: None, pipeline, lambda: Prices(1e9, 1e9), lambda: 1.0, None
    )
    link_s = {pair: 1e-4 for pairs in probes.rounds(ranks, 8, layout.pp) for pair in pairs}
    link_s[max(link_s)] += 0.1 * has_slow_link
    for number in range(40):
        forward = random.normal(2, 0.02, ranks)
        forward[808:816] *= 2 if number >= 10 else 1
        ones = np.ones(ranks)
        phases = Phases(ones / 100, forward, 2 * forward, ones, ones / 10, ones / 1000, ones * 1e15)
        step = StepTimes(
            float(phases.busy_s.max()) + 1, phases, 32 * layout.data_ranks, micro_batches
        )
        start = time.perf_counter()
        watch.observe(number, step)
        observing_s = time.perf_counter() - start
        if watch.wants_probes:
            watch.take(ProbeResults([1e15] * ranks, [{"host": ""}] * ranks, link_s, 1e9))
        start = time.perf_counter()
        responder.respond(number, step)
        times.append(observing_s + time.perf_counter() - start)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    cases, folder = parser.parse_args().cases, SHARED / "data/recordings/steptimes"
    noise = recorded.noises(folder)
    with ProcessPoolExecutor() as pool:
        found_in = pool.map(
            partial(recorded.steps_to_find, noise=noise), range(cases), chunksize=25
        )
        healthy = pool.map(
            partial(recorded.raises_alarm, noise=noise), range(cases, 2 * cases), chunksize=25
        )
        taken, alarms = list(filter(None, found_in)), sum(healthy)
    print(f"Found at the right rank within {recorded.DEADLINE} steps: {len(taken)} of {cases}")
    print(f"Steps taken: a median of {statistics.median(taken):g}, and at most {max(taken)}")
    print(f"Healthy runs of {recorded.STEPS:,} steps with an alarm: {alarms} of {cases}")
    for pattern, (first, last) in recorded.SLOW_STRETCHES.items():
        found = [
            (each.first_step, each.last_step) for each in recorded.stretches_found(folder, pattern)
        ]
        print(f"{pattern} is slow in {first}-{last}. Found: {found}")
    rows = []
    gc.disable()  # as it is in a run
    for text, count, has_slow_link in (("dp=2048,tp=8", 4, False), ("dp=128,tp=8,pp=16", 32, True)):
        times = decision_times_s(Layout.parse(text), count, has_slow_link)
        shown = {
            "Median, ms": f"{statistics.median(times) * 1e3:.1f}",
            "Most": f"{max(times) * 1e3:.1f}",
        }
        rows.append(
            {"A decision at 16,384 ranks": text + ", and a slow link" * has_slow_link} | shown
        )
    print_rows(rows)


if __name__ == "__main__":
    main()
