"""The base class of the custom autograd functions, and dtype helpers."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from paceline.runtime import compat


class Function(torch.autograd.Function):
    """An autograd function. With `retain_graph`, backward never changes its saved tensors."""

    def __init_subclass__(cls) -> None:
        cls.forward = staticmethod(compat.with_fresh_outputs(cls.forward))  # type: ignore[method-assign]

    @classmethod
    def run(cls, *arguments: Any) -> Tensor:
        """A typed `apply`."""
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
        """Skip `apply` in inference mode, where it is a tenth of the time to decode a sequence."""
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            return cls.forward(_InferenceContext(), *arguments)
        return cls.apply(*arguments)  # type: ignore[no-untyped-call]


class _InferenceContext:
    """The context of a forward pass that no backward pass will follow."""

    def save_for_backward(self, *_: Any) -> None: ...

    def set_materialize_grads(self, _: bool) -> None: ...


def wide(dtype: torch.dtype) -> torch.dtype:
    """The accumulation dtype: fp32, or fp64 for fp64 inputs."""
    return torch.promote_types(dtype, torch.float32)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    has_autocast = torch.amp.autocast_mode.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else nullcontext()
