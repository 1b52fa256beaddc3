"""The causal convolution, by `fla-core`."""

from fla.modules.causal_conv1d import causal_conv1d
from torch import Tensor

from paceline.kernels.gpu.fla import documents, gradients


def conv_forward(x: Tensor, weight: Tensor, lengths: list[int]) -> list[Tensor]:
    return [_convolved(x[None], weight, lengths)[0]]


def conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, lengths: list[int], trains: bool
) -> list[Tensor]:
    x_grad, weight_grad = gradients(
        lambda x, weight: _convolved(x, weight, lengths), (x[None], weight), grad[None]
    )
    return [x_grad[0], weight_grad][: 1 + trains]


def _convolved(x: Tensor, weight: Tensor, lengths: list[int]) -> Tensor:
    y: Tensor = causal_conv1d(x, weight, activation="silu", **documents(lengths, x.device))[0]
    return y
