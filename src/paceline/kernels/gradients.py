"""Add up weights' gradients, and measure them."""

from collections.abc import Sequence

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
        if weight.grad is None:
            weight.grad = matmul(output_grad.T, x).to(weight.dtype)
        else:
            add_matmul(weight.grad, output_grad.T, x)


def sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), device=device)
    if device.type != "cpu":
        return torch.nn.utils.get_total_norm(tensors).square()
    # A CPU takes one long norm on one thread, and with an error of up to 1e-3. Rows avoid both.
    rows = [torch.linalg.vector_norm(each, dim=-1).reshape(-1) for each in tensors]
    return torch.cat(rows).square().sum()
