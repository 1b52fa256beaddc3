"""The gated activation between a feed-forward layer's two matmuls, outside autograd."""

import torch
from torch import Tensor


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, for (tokens, 2 * width) that holds the gate first."""
    gate, up = gate_up.chunk(2, -1)
    return torch.nn.functional.silu(gate).mul_(up)


def swiglu_backward(grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `gate_up`; and `swiglu(gate_up)`, which is cheap to make again here."""
    gate, up = gate_up.chunk(2, -1)
    result = torch.empty_like(gate_up)
    gate_grad, up_grad = result.chunk(2, -1)
    activated = torch.nn.functional.silu(gate)
    torch.mul(grad, activated, out=up_grad)
    torch.mul(grad, up, out=gate_grad)
    torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
    return result, activated.mul_(up)
