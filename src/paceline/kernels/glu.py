"""The gated activation between a feed-forward layer's two matmuls: SwiGLU, or GeGLU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from paceline.kernels.dispatch import kernel, opaque
from paceline.kernels.function import Function, wide


def glu(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    """`silu(gate) * up` for (tokens, width); or with GELU, as tanh approximates it."""
    return _Glu.run(gate, up, is_gelu)


def swiglu(gate_up: Tensor) -> Tensor:
    """Outside autograd, for (tokens, 2 * width) that holds the gate first."""
    gate, up = gate_up.chunk(2, -1)
    return glu_forward(gate, up, False)[0]


# A compiler would see that the forward pass had made the product already, and keep it.
@opaque(lambda grad, gate_up: [torch.empty_like(gate_up), torch.empty_like(grad)])
def swiglu_backward(grad: Tensor, gate_up: Tensor) -> list[Tensor]:
    """The gradient of `gate_up`, and `swiglu(gate_up)`, which is cheap to recompute here."""
    gate, up = gate_up.chunk(2, -1)
    return glu_backward(grad, gate, up, False, True)


class _Glu(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = is_gelu
        return glu_forward(gate, up, is_gelu)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        gate_grad, up_grad = glu_backward(grad, gate, up, ctx.is_gelu, False)
        return gate_grad, up_grad, None


@kernel()
def glu_forward(gate: Tensor, up: Tensor, is_gelu: bool) -> list[Tensor]:
    return [(_activated(gate.to(wide(gate.dtype)), is_gelu) * up).to(gate.dtype)]


@glu_forward.on_cpu
def _forward(gate: Tensor, up: Tensor, is_gelu: bool) -> list[Tensor]:
    return [_activated(gate, is_gelu).mul_(up)]


@kernel()
def glu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool, merged: bool
) -> list[Tensor]:
    """The two gradients. If `merged`, they are side by side, and the forward result follows."""
    wide_grad, wide_gate = grad.to(wide(grad.dtype)), gate.to(wide(gate.dtype))
    activated = _activated(wide_gate, is_gelu)
    if is_gelu:
        gate_grad = torch.ops.aten.gelu_backward(wide_grad * up, wide_gate, approximate="tanh")
    else:
        gate_grad = torch.ops.aten.silu_backward(wide_grad * up, wide_gate)
    results = [gate_grad, wide_grad * activated]
    results = [torch.cat(results, -1), activated * up] if merged else results
    return [each.to(gate.dtype) for each in results]


@glu_backward.on_cpu
def _backward(grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool, merged: bool) -> list[Tensor]:
    both = gate.new_empty(len(gate), 2 * gate.shape[1])
    gate_grad, up_grad = both.chunk(2, -1)
    activated = _activated(gate, is_gelu)
    torch.mul(grad, activated, out=up_grad)
    torch.mul(grad, up, out=gate_grad)
    if is_gelu:  # oneDNN's kernel cannot write into a view
        gate_grad.copy_(torch.ops.aten.gelu_backward(gate_grad, gate, approximate="tanh"))
    else:
        torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
    return [both, activated.mul_(up)] if merged else [gate_grad, up_grad]


def _activated(gate: Tensor, is_gelu: bool) -> Tensor:
    return gelu(gate, approximate="tanh") if is_gelu else silu(gate)
