"""Accumulate weight gradients directly into `.grad`, now or deferred."""

from collections.abc import Callable

import torch
from torch import Tensor

from paceline.kernels.matmul import add_matmul, matmul


def add_gradient(weight: Tensor, more: Tensor) -> None:
    weight.grad = more.to(weight.dtype) if weight.grad is None else weight.grad.add_(more)


def add_product(weight: Tensor, output_grad: Tensor, x: Tensor) -> None:
    """Add to `weight.grad` the gradient of `weight` in `x @ weight.T`, inside the matmul."""
    if weight.grad is None:
        add_gradient(weight, matmul(output_grad.T, x))
    else:
        add_matmul(weight.grad, output_grad.T, x)


class GradientSink:
    """Adds the gradients of matrices straight into their `grad`, so hooks on them do not fire.

    Autograd would first make each micro-batch's gradient as a new tensor, and then add it: two
    more passes over the largest tensors of the step.
    """

    def add_product(self, weight: Tensor, output_grad: Tensor, x: Tensor) -> None:
        self._do(lambda: add_product(weight, output_grad, x))

    def add(self, weight: Tensor, gradient: Callable[[], Tensor]) -> None:
        self._do(lambda: add_gradient(weight, gradient()))

    def _do(self, work: Callable[[], None]) -> None:
        work()


class DeferringSink(GradientSink):
    """Defers weight gradients, so that a zero-bubble pipeline can compute them in its bubbles."""

    def __init__(self) -> None:
        self._pending: list[Callable[[], None]] = []

    def take(self) -> Callable[[], None]:
        """Return a function that runs all the work deferred since the last call."""
        pending, self._pending = self._pending, []

        @torch.no_grad()
        def finish() -> None:
            while pending:
                pending.pop()()

        return finish

    def _do(self, work: Callable[[], None]) -> None:
        self._pending.append(work)
