"""One call for each kernel, which picks its reference, its CPU path or Triton by the device.

A kernel is a function of tensors, outside autograd. On a GPU it runs as a PyTorch operator, so that
torch.compile, fake tensors and the profiler all see it as one step.
"""

import importlib
import inspect
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")  # a list of new tensors, or None

_LIBRARY = torch.library.Library("paceline", "FRAGMENT")
_SAMPLE_ROWS = 37


def wants_triton(x: Tensor) -> bool:
    return x.is_cuda and x.dtype != torch.float64


class Kernel(Generic[P, R]):
    """Its Triton version has the reference's name, in the module of the same name under `gpu`."""

    def __init__(
        self, reference: Callable[P, R], shared: Collection[str], mutates: Collection[str]
    ) -> None:
        self.name: str = reference.__name__
        self.reference: Callable[P, R] = reference
        self._cpu: Callable[P, R] = reference
        self._names, self._shared = list(inspect.signature(reference).parameters), shared
        self._chosen: dict[object, Callable[..., R]] = {}
        self._operator: Callable[P, R] = _define(reference, self._run, reference, mutates)

    def on_cpu(self, function: Callable[P, R]) -> None:
        """Give a CPU a path that makes fewer passes than the reference."""
        self._cpu = function

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> R:
        first: Any = arguments[0]
        if wants_triton(first):
            return self._operator(*arguments, **named)
        # A compiler fuses the reference by itself.
        return (self.reference if torch.compiler.is_compiling() else self._cpu)(*arguments, **named)

    def triton(self) -> Callable[P, R]:
        module = self.reference.__module__.replace(".kernels.", ".kernels.gpu.")
        function: Callable[P, R] = getattr(importlib.import_module(module), self.name)
        return function

    def _run(self, *arguments: Any) -> R:
        first = arguments[0]
        if not first.numel():
            return _contiguous(self.reference)(*arguments)
        if first.is_cuda and first.device.index != torch.cuda.current_device():
            with torch.cuda.device(first.device):  # Triton launches on the current one
                return self._run(*arguments)
        case = (first.device, *map(_specialisation, arguments))
        if case not in self._chosen:
            self._chosen[case] = self._choose(arguments)
        return self._chosen[case](*arguments)

    def _choose(self, arguments: Sequence[Any]) -> Callable[..., R]:
        """Triton, if it builds for such arguments and agrees with the reference on a sample."""
        try:
            with torch.autocast(arguments[0].device.type, enabled=False):
                outcomes = [self._try(each, arguments) for each in (self.triton(), self.reference)]
            if all(_agree(*pair) for pair in zip(*outcomes, strict=True)):
                return self.triton()
            fault = "disagrees with its reference"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            fault = f"does not build ({type(error).__name__}: {str(error).strip()[-200:]})"
        warnings.warn(
            f"The Triton kernel {self.name} {fault}. Plain PyTorch takes its place, and is slower.",
            RuntimeWarning,
            stacklevel=1,
        )
        return _contiguous(self.reference)

    def _try(self, function: Callable[..., R], arguments: Sequence[Any]) -> list[Tensor]:
        """All that it gives or changes. The values are random, since real ones may all be zero."""
        generator = torch.Generator(arguments[0].device).manual_seed(0)

        def like(name: str, x: Any) -> Any:
            if not isinstance(x, Tensor):  # a low temperature would make these values overflow
                return 0.9 if isinstance(x, float) and x else x
            x = x if name in self._shared else x[:_SAMPLE_ROWS]
            if not x.is_floating_point():
                return x.clone()
            return x.new_empty(x.shape).uniform_(-2, 2, generator=generator)

        sample = [like(name, each) for name, each in zip(self._names, arguments, strict=True)]
        results: Any = function(*sample) or []
        return [*results, *(x for x in sample if isinstance(x, Tensor))]


def kernel(
    shared: Collection[str] = (), mutates: Collection[str] = ()
) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """Make a kernel of its reference. All tensors but the `shared` ones have the same rows."""

    def decorate(reference: Callable[P, R]) -> Kernel[P, R]:
        return Kernel(reference, shared, mutates)

    return decorate


def opaque(fake: Callable[..., R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Have torch.compile call a function as it is. `fake` gives the shapes of its results."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        operator = _define(function, _contiguous(function), fake, ())

        def call(*arguments: P.args, **named: P.kwargs) -> R:
            return (operator if torch.compiler.is_compiling() else function)(*arguments, **named)

        return call

    return decorate


def _define(
    like: Callable[P, R],
    function: Callable[..., R],
    fake: Callable[..., R],
    mutates: Collection[str],
) -> Callable[P, R]:
    """An operator with the name and signature of `like`."""
    name = like.__name__.lstrip("_")
    _LIBRARY.define(name + torch.library.infer_schema(like, mutates_args=mutates))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"paceline::{name}", _contiguous(fake), lib=_LIBRARY)
    operator: Callable[P, R] = getattr(torch.ops.paceline, name).default
    return operator


def _contiguous(function: Callable[..., R]) -> Callable[..., R]:
    """A compiler relies on an operator's strides."""

    def call(*arguments: Any) -> Any:
        results: Any = function(*arguments)
        return results and [each.contiguous() for each in results]

    return call


def _specialisation(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.shape[1:]
    return bool(value) if isinstance(value, float) else value


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    tolerance = 1e-4 if actual.element_size() > 2 else 1e-2
    actual, expected = actual.float(), expected.float()
    return bool((actual - expected).norm() <= tolerance * expected.norm())
