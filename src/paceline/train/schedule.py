"""The learning-rate schedule, as a pure function of the step."""

import math

from paceline.spec.settings.sections import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. The first is above zero, and the last is the floor."""
    assert settings.lr is not None and settings.warmup_steps is not None
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    peak_until = max(settings.warmup_steps, 1)
    if settings.schedule == "constant_then_decay":
        peak_until = max(peak_until, steps - round(settings.decay_fraction * steps))
    if step <= peak_until:
        return settings.lr
    progress = (step - peak_until) / (steps - peak_until)
    left = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return settings.lr * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left)
