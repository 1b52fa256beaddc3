"""Record a function's operators once, and repeat them without the Python and the views between.

It does for a CPU what a CUDA graph does, on the same terms: inputs are changed in place, shapes
are fixed, and nothing may depend on a tensor's values.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Their functions are called in half the time that `torch.ops` takes.
_BINDINGS = (torch._C._VariableFunctions, torch._C._nn, torch._C._linalg)  # type: ignore[attr-defined]


class Tape(TorchDispatchMode):
    """It records while it is entered, and keeps every result's memory to write into again."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps: list[Callable[[], object]] = []
        self._is_paused = False

    def play(self) -> None:
        for step in self._steps:
            step()

    def live(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that is not recorded, but called anew each time. It gives a tensor or None."""

        def call(*arguments: Any) -> Any:
            self._is_paused = True
            result = function(*arguments)
            self._is_paused, again = False, partial(function, *arguments)
            self._steps.append(again if result is None else lambda: result.copy_(again()))
            return result

        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        if self._is_paused:
            return result
        if func._schema.is_mutable:
            self._steps.append(partial(getattr(Tensor, name, func), *args, **kwargs))
        elif not {*_memory(result)} <= {*_memory((args, kwargs))}:
            self._steps.append(_into(result, func, name, args, kwargs))
        return result


def _memory(values: Any) -> Iterator[int]:
    return (x.untyped_storage().data_ptr() for x in tree_leaves(values) if isinstance(x, Tensor))


def _into(result: Tensor, operator: Any, name: str, args: Any, kwargs: Any) -> Callable[[], object]:
    for function in filter(None, (getattr(each, name, None) for each in _BINDINGS)):
        with suppress(TypeError):  # it takes no `out`, or other arguments than the operator does
            (step := partial(function, *args, **kwargs, out=result))()
            return step
    return lambda: result.copy_(operator(*args, **kwargs))
