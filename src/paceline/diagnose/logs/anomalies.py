"""Find slow periods and loss spikes in a whole run's series, offline."""

from dataclasses import dataclass

import numpy as np

from paceline.diagnose.arrays import Floats, running_median, true_runs

# Thresholds, as multiples of the normal step time.
_MIN_SLOWDOWN = 1.1  # for a slow period
_STALL = 2.0  # for a single step
_LASTING = 1.15  # for a period that lasts to the end of the log
_SLOW_START = 1.5  # for a period at the start of the log
# The minimum length and cost of a slow period, in lines of the log.
_MIN_POINTS, _MIN_LOST = 4, 3.0
_LONG_INTERVAL = 20  # steps from one line to the next
# Shares of the log. A slow start that ends before the first is a warm-up. A slow end that begins
# before the second is a lasting rise.
_WARM_UP, _LONGEST_TAIL = 0.1, 0.67
_LEVEL_REACH, _LOSS_REACH = 25, 15  # neighbours on each side, in a running median
# A spike is this many times the loss's usual change per step, and at least this share of the loss.
_SPIKE_DEVIATIONS, _MIN_SPIKE = 8.0, 0.1


@dataclass(frozen=True)
class SlowPeriod:
    first_step: int
    last_step: int
    slowdown: float
    lost: float  # the time lost, in the unit of the step times


@dataclass(frozen=True)
class Slowdowns:
    periods: list[SlowPeriod]
    stalls: list[SlowPeriod]  # single slow steps outside the slow periods
    rises: list[SlowPeriod]
    """Slowdowns from which the job never recovered, as when its batch size is ramped up."""
    total: float


@dataclass(frozen=True)
class LossSpike:
    first_step: int
    last_step: int | None  # None if the loss never recovered
    before: float
    peak: float | None  # None if the loss was not finite


def find_slowdowns(steps: Floats, times: Floats, work: Floats) -> Slowdowns:
    """Find the steps that took longer per unit of work than the job did both before and after.

    At either end of the log, one of those two comparisons is enough.
    """
    interval = float(np.median(np.diff(steps, append=steps[-1] + 1)))
    counts = np.diff(steps, prepend=steps[0] - interval).clip(1, 10 * interval)
    paces, size, reach = times / work, len(steps), min(_LEVEL_REACH, len(steps) // 8)
    level = running_median(paces, reach)
    so_far, to_come = np.minimum.accumulate(level), np.minimum.accumulate(level[::-1])[::-1]
    usual = np.maximum(so_far, to_come)
    is_ramped = work[-1] > _SLOW_START * work[0]  # a small batch is slow for its size
    # A line that covers many steps holds their mean, and so has little noise.
    least_points = _MIN_POINTS if interval < _LONG_INTERVAL else 2

    def period(start: int, stop: int, pace: Floats) -> SlowPeriod:
        own = slice(start, stop)
        lost = float(((paces[own] - pace[own]) * work[own] * counts[own]).sum())
        slowdown = round(float(np.median(paces[own] / pace[own])), 3)
        return SlowPeriod(int(steps[start]), int(steps[stop - 1]), slowdown, lost)

    def above(pace: Floats, factor: float, earliest: int = 0) -> list[tuple[int, int]]:
        is_above = running_median(paces / pace, min(least_points // 2, reach)) > factor
        found = _bridged([each for each in true_runs(is_above) if each[0] >= earliest])
        return [(start, stop) for start, stop in found if stop - start >= least_points]

    # A warm-up must not be joined to a rise that follows it.
    tail = [(start, stop) for start, stop in above(so_far, _LASTING, earliest=1) if stop == size]
    rises = [period(*each, so_far) for each in tail if each[0] < _LONGEST_TAIL * size]
    candidates = [(*each, so_far) for each in tail if not rises]
    candidates += [
        (start, stop, to_come)
        for start, stop in above(to_come, _SLOW_START)
        if start == 0 and _WARM_UP * size < stop < size and not is_ramped
    ]
    candidates += [(*each, usual) for each in above(usual, _MIN_SLOWDOWN) if each[0]]
    is_slow, periods = np.zeros(size, bool), []
    for start, stop, pace in candidates:
        found = period(start, stop, pace)
        weight = (found.slowdown - 1) * (stop - start)
        is_costly = found.slowdown >= _MIN_SLOWDOWN and weight >= _MIN_LOST
        if is_costly and not is_slow[start:stop].any():
            periods.append(found)
            is_slow[start:stop] = True
    singles = np.flatnonzero((paces > _STALL * usual) & ~is_slow).tolist()
    stalls = [period(each, each + 1, usual) for each in singles if each]
    periods.sort(key=lambda each: each.first_step)
    return Slowdowns(periods, stalls, rises, float((times * counts).sum()))


def _bridged(runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join runs that are close together, since noise can briefly hide a mild slowdown."""
    joined: list[tuple[int, int]] = []
    for start, stop in runs:
        if joined:
            earlier_start, earlier_stop = joined[-1]
            longer = max(stop - start, earlier_stop - earlier_start)
            if start - earlier_stop <= min(longer // 4, 2 * _LEVEL_REACH):
                start = joined.pop()[0]
        joined.append((start, stop))
    return joined


def find_spikes(steps: Floats, losses: Floats) -> list[LossSpike]:
    """Find loss spikes. A spike lasts until the loss is back near its earlier level."""
    is_finite = np.isfinite(losses)
    if not is_finite.any():
        return [LossSpike(int(steps[0]), None, 0, None)] if len(steps) else []
    latest_finite = np.maximum(is_finite.cumsum() - 1, 0)
    before, margin = (each[latest_finite] for each in _level_and_margin(losses[is_finite]))
    spikes, done = [], 0
    for start in np.flatnonzero(~(losses <= before + margin) | ~is_finite).tolist():
        if start < done:
            continue
        done, bar = start + 1, before[start] + margin[start] / 2
        while done < len(losses) and not (is_finite[done] and losses[done] <= bar):
            done += 1
        peak = float(losses[start:done].max()) if is_finite[start:done].all() else None
        last = int(steps[done - 1]) if done < len(losses) else None
        spikes.append(LossSpike(int(steps[start]), last, float(before[start]), peak))
    return spikes


def _level_and_margin(losses: Floats) -> tuple[Floats, Floats]:
    """Return the loss's level before each step, and the margin above it that makes a spike."""
    width, count = 2 * _LOSS_REACH + 1, len(losses)
    padded = np.append(np.full(width, losses[0]), losses)
    level = running_median(padded, _LOSS_REACH)[_LOSS_REACH : _LOSS_REACH + count]
    # A long median lags behind a loss that falls fast, so a short one may lower it by up to half.
    recent = running_median(np.append(losses[[0, 0]], losses), 2)[: count - 1]
    level = np.minimum(level, np.maximum(np.append(losses[:1], recent), level - np.abs(level) / 2))
    noise = running_median(np.abs(np.diff(losses, prepend=losses[0])), min(2 * width, count - 1))
    return level, np.maximum(_SPIKE_DEVIATIONS * noise, _MIN_SPIKE * np.abs(level))


def find_climb(steps: Floats, losses: Floats) -> LossSpike | None:
    """Find a rise of the loss from its minimum that is too gradual to be a spike."""
    steps, losses = steps[np.isfinite(losses)], losses[np.isfinite(losses)]
    if len(losses) < 2 * _LOSS_REACH:
        return None
    level = running_median(losses, min(_LOSS_REACH, len(losses) // 16))
    best, noise = int(level.argmin()), np.median(np.abs(np.diff(losses)))
    margin = max(_MIN_SPIKE * abs(level[best]), _SPIKE_DEVIATIONS / 2 * noise)
    if level[-1] - level[best] <= margin:
        return None
    return LossSpike(int(steps[best]), None, float(level[best]), float(level[-1]))
