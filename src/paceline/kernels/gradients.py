"""Add up weights' gradients, and measure them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline.kernels.matmul import add_matmul, matmul


class GradientSink:
    """Adds the gradients of matrices straight into their `grad`, so hooks on them do not fire.

    Autograd would first make each micro-batch's gradient as a new tensor, and then add it: two
    more passes over the largest tensors of the step.
    """

    def add_product(self, weight: Tensor, output_grad: Tensor, x: Tensor) -> None:
        """Add the gradient of `weight` in `x @ weight.T`."""

        def work() -> None:
            if weight.grad is None:
                weight.grad = matmul(output_grad.T, x).to(weight.dtype)
            else:
                add_matmul(weight.grad, output_grad.T, x)

        self._do(work)

    def add(self, weight: Tensor, gradient: Callable[[], Tensor]) -> None:
        def work() -> None:
            more = gradient()
            weight.grad = more.to(weight.dtype) if weight.grad is None else weight.grad.add_(more)

        self._do(work)

    def _do(self, work: Callable[[], None]) -> None:
        work()


class DeferringSink(GradientSink):
    """Puts the work off, so that a pipeline can do it while it would otherwise wait."""

    def __init__(self) -> None:
        self._pending: list[Callable[[], None]] = []

    def take(self) -> Callable[[], None]:
        """A call that does all that was put off since the last one was taken."""
        pending, self._pending = self._pending, []

        @torch.no_grad()
        def finish() -> None:
            while pending:
                pending.pop()()

        return finish

    def _do(self, work: Callable[[], None]) -> None:
        self._pending.append(work)


def sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), device=device)
    if device.type != "cpu":
        return torch.nn.utils.get_total_norm(tensors).square()
    # A CPU takes one long norm on one thread, and with an error of up to 1e-3. Rows avoid both.
    rows = [torch.linalg.vector_norm(each, dim=-1).reshape(-1) for each in tensors]
    return torch.cat(rows).square().sum()
