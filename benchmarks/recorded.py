"""The step times of real jobs, as noise for the detector."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.api import Detector, Slowdown
from paceline.health.detector import Floats

# The recordings' notes, which are model-labelled.
SLOW_STRETCHES = {
    "gpt3_weekly_mcore_tp2_pp2*gb200": (1407, 1425),
    "deepseekv3*h100": (29950, 30645),
    "deepseekv3*gb200": (24565, 25920),
    "nemotron3*sm__gb200": (2710, 2840),
}
STEPS, DEADLINE = 1000, 50
_LEVEL_STEPS = 31


def read_series(path: Path) -> tuple[list[int], Floats]:
    """The steps and their times, from Megatron's golden values or a modded-nanogpt log."""
    text = gzip.decompress(path.read_bytes()).decode()
    if ".json" in path.suffixes:
        values = json.loads(text)["iteration-time"]["values"]
        times = {int(step): each for step, each in values.items() if isinstance(each, float)}
        return list(times), np.array(list(times.values()))
    totals = np.array(re.findall(r"step:(\d+)/\d+ train_time:(\d+)ms", text), int)
    return totals[1:, 0].tolist(), np.diff(totals[:, 1]).astype(float)


def noises(folder: Path) -> list[Floats]:
    """For each series, its times over their running median, without the slow stretches."""
    found = []
    for path in sorted([*folder.glob("megatron_golden/*.gz"), *folder.glob("nanogpt_8xh100/*.gz")]):
        steps, times = read_series(path)
        for pattern, (first, last) in SLOW_STRETCHES.items():
            if path.match(f"{pattern}.json.gz"):
                times = times[[not first <= step <= last for step in steps]]
        level = np.median(sliding_window_view(times, _LEVEL_STEPS), 1)
        found.append(times[_LEVEL_STEPS // 2 :][: len(level)] / level)
    return found


def stretches_found(folder: Path, pattern: str) -> list[Slowdown]:
    (path,) = folder.glob(f"megatron_golden/{pattern}.json.gz")
    detector = Detector()
    turns = [
        turn for step in zip(*read_series(path), strict=True) for turn in detector.observe(*step)
    ]
    return [each for each in turns if each.last_step is not None]


def _draw(seed: int, noise: list[Floats]) -> tuple[np.random.Generator, int, Floats]:
    random = np.random.default_rng(seed)
    return random, 8 << int(random.integers(10)), noise[random.integers(len(noise))]


def steps_to_find(seed: int, noise: list[Floats]) -> int | None:
    """One of 8 to 4,096 ranks becomes 1.1 to 3 times slower. None if it is not the first named."""
    random, ranks, values = _draw(seed, noise)
    slow, start = int(random.integers(ranks)), int(random.integers(100))
    factor, detector = np.exp(random.uniform(np.log(1.1), np.log(3))), Detector(ranks)
    for step in range(start + DEADLINE):
        seconds = random.choice(values, ranks)
        seconds[slow] *= factor if step >= start else 1
        if found := detector.observe(step, seconds):
            return step - start + 1 if found[0].ranks == (slow,) and step >= start else None
    return None


def raises_alarm(seed: int, noise: list[Floats]) -> bool:
    random, ranks, values = _draw(seed, noise)
    detector = Detector(ranks)
    return any(detector.observe(step, random.choice(values, ranks)) for step in range(STEPS))
