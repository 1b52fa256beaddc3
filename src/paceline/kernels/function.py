"""What the hand-written backward passes have in common."""

from typing import Any

import torch
from torch import Tensor

from paceline.runtime import compat


class Function(torch.autograd.Function):
    """A backward never changes what it saved while the graph is kept, so it can be run twice."""

    def __init_subclass__(cls) -> None:
        cls.forward = staticmethod(compat.with_new_results(cls.forward))  # type: ignore[method-assign]

    @classmethod
    def run(cls, *arguments: Any) -> Tensor:
        """`apply`, with a type."""
        result: Tensor = cls.apply(*arguments)  # type: ignore[no-untyped-call]
        return result

    @classmethod
    def run_pair(cls, *arguments: Any) -> tuple[Tensor, Tensor]:
        first, second = cls.apply(*arguments)  # type: ignore[no-untyped-call]
        return first, second


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that sums are kept in: fp32, unless the inputs are wider still."""
    return torch.promote_types(dtype, torch.float32)
