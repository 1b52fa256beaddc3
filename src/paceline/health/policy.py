"""The possible responses to a slowdown, and the policy that decides when one is due.

Nobody knows how long a slowdown will last. So each response waits until the time that it would
already have saved reaches its price, which costs at most twice the best choice in hindsight (the
ski-rental rule, as Greyhound uses it).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.planner.pipeline.adapting import Timing

FREE_PRICE_S = 1.0
"""The price of a response that takes no time. It changes rounding, which a blip is not worth."""

_MIN_GAIN = 1.05


@dataclass(frozen=True)
class Rebalance:
    speeds: tuple[float, ...] | None
    """The speed of each data rank, by which to split the batch, or None for an even split."""


@dataclass(frozen=True)
class Reschedule:
    timing: Timing | None  # None for the planned schedule


@dataclass(frozen=True)
class MoveLayers:
    stages: tuple[range, ...]


@dataclass(frozen=True)
class ExcludeNode:
    node: int
    flops_per_s: float = 0.0
    """The rate its devices must reach for the node to return, or 0 if no probe showed the fault."""


Response = Rebalance | Reschedule | MoveLayers | ExcludeNode


@dataclass(frozen=True)
class Option:
    response: Response
    price_s: float
    saving_s: float  # the seconds saved in each step
    undoes: bool = False  # whether it returns to the plan at no cost, and so needs no gain


@dataclass(frozen=True)
class Decision:
    option: Option
    lost_s: float
    expected_gain: float


class Policy:
    def __init__(self) -> None:
        self._lost_s: dict[object, float] = {}

    def decide(self, step_s: float, options: Sequence[Option], late: int = 0) -> Decision | None:
        """Return the first option that is due, if any. Call it once per step.

        A new option would also have helped in the `late` steps before this one. That is a guess
        from one step, so it can pay only for a response that takes no time.
        """
        worthwhile = [each for each in options if each.undoes or _gain(each, step_s) >= _MIN_GAIN]
        self._lost_s = {
            account: self._lost_s.get(account, min(late * saving_s, FREE_PRICE_S)) + saving_s
            for account, saving_s in ((_account(x), max(x.saving_s, 0)) for x in worthwhile)
        }
        for option in worthwhile:
            if (lost_s := self._lost_s[_account(option)]) >= option.price_s:
                del self._lost_s[_account(option)]
                return Decision(option, lost_s, _gain(option, step_s))
        return None


def _account(option: Option) -> object:
    """Return the key under which an option's losses add up. Each node has its own."""
    response = option.response
    return response.node if isinstance(response, ExcludeNode) else type(response)


def _gain(option: Option, step_s: float) -> float:
    return step_s / max(step_s - option.saving_s, step_s / 100)
