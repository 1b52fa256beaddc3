"""How often to save."""

import math

# Meta reports 419 unexpected interruptions in 54 days of training Llama 3 on 16,384 GPUs. A small
# job is more likely to meet a closed lid or a pre-emption.
_DEVICE_S_BETWEEN_FAULTS = 54 * 86400 * 16384 / 419
_MOST_S_BETWEEN_FAULTS = 86400.0


def time_between_faults_s(devices: int, faults: int, elapsed_s: float) -> float:
    """The expected time between faults for `devices`, or the run's own if that is shorter."""
    usual = min(_DEVICE_S_BETWEEN_FAULTS / devices, _MOST_S_BETWEEN_FAULTS)
    return min(usual, elapsed_s / faults) if faults else usual


def save_interval_s(cost_s: float, write_s: float, between_faults_s: float) -> float:
    """Young's interval, but never so short that a save would wait for the one before it.

    Saving every T seconds loses `cost / T` of the time to saves, and `T / 2` to each fault.
    The sum, `cost / T + T / (2 between_faults)`, is least at this T.
    """
    return max(math.sqrt(2 * cost_s * between_faults_s), 1.5 * write_s)
