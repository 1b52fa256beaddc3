"""What the hand-written backward passes have in common."""

from contextlib import AbstractContextManager, nullcontext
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
        result: Tensor = cls._call(arguments)
        return result

    @classmethod
    def run_pair(cls, *arguments: Any) -> tuple[Tensor, Tensor]:
        first, second = cls._call(arguments)
        return first, second

    @classmethod
    def run_many(cls, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(cls._call(arguments))

    @classmethod
    def _call(cls, arguments: tuple[Any, ...]) -> Any:
        """`apply` itself would be a tenth of the time of decoding one sequence."""
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            return cls.forward(_Forgetful(), *arguments)
        return cls.apply(*arguments)  # type: ignore[no-untyped-call]


class _Forgetful:
    """The context of a forward pass that no backward pass will follow."""

    def save_for_backward(self, *_: Any) -> None: ...

    def set_materialize_grads(self, _: bool) -> None: ...


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that sums are kept in: fp32, unless the inputs are wider still."""
    return torch.promote_types(dtype, torch.float32)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    has_autocast = torch.amp.autocast_mode.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else nullcontext()
