"""The gated activation between a feed-forward layer's two matmuls, such as SwiGLU.

The kernels take the fields of an `Activation` as their arguments.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from paceline.kernels.dispatch import kernel, opaque
from paceline.kernels.function import Function, wide
from paceline.spec.model.feed_forward import Activation


def glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """The activation of `gate` times `up`, both (tokens, width)."""
    return _Glu.run(gate, up, activation)


def merged_glu(gate_up: Tensor, activation: Activation) -> Tensor:
    """Outside autograd, for (tokens, 2 * width) that holds the gate first."""
    gate, up = gate_up.chunk(2, -1)
    return glu_forward(gate, up, *activation)[0]


# A compiler would see that the forward pass had made the product already, and keep it.
@opaque(lambda grad, gate_up, *_: [torch.empty_like(gate_up), torch.empty_like(grad)])
def merged_glu_backward(
    grad: Tensor, gate_up: Tensor, is_gelu: bool, limit: float, alpha: float
) -> list[Tensor]:
    """The gradient of `gate_up`, and its `merged_glu`, which is cheap to recompute here."""
    gate, up = gate_up.chunk(2, -1)
    return glu_backward(grad, gate, up, is_gelu, limit, alpha, True)


class _Glu(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return glu_forward(gate, up, *activation)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up), (is_gelu, limit, alpha) = ctx.saved_tensors, ctx.activation
        gate_grad, up_grad = glu_backward(grad, gate, up, is_gelu, limit, alpha, False)
        return gate_grad, up_grad, None


@kernel()
def glu_forward(
    gate: Tensor, up: Tensor, is_gelu: bool, limit: float, alpha: float
) -> list[Tensor]:
    exact = wide(gate.dtype)
    return [_product(gate.to(exact), up.to(exact), is_gelu, limit, alpha).to(gate.dtype)]


@glu_forward.on_cpu
def _forward(gate: Tensor, up: Tensor, is_gelu: bool, limit: float, alpha: float) -> list[Tensor]:
    return [_product(gate, up, is_gelu, limit, alpha)]


@kernel()
def glu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool, limit: float, alpha: float, merged: bool
) -> list[Tensor]:
    """The two gradients. If `merged`, they are side by side, and the forward result follows."""
    dtype, (grad, gate, up) = gate.dtype, (x.to(wide(x.dtype)) for x in (grad, gate, up))
    if limit:
        capped, other = alpha * gate.clamp(max=limit), up.clamp(-limit, limit) + 1
        activated = silu(capped) / alpha
        gate_grad = torch.ops.aten.silu_backward(grad * other, capped) * (gate <= limit)
        results = [gate_grad, grad * activated * (up.abs() <= limit)]
    else:
        activated, other = _activated(gate, is_gelu), up
        if is_gelu:
            gate_grad = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
        else:
            gate_grad = torch.ops.aten.silu_backward(grad * up, gate)
        results = [gate_grad, grad * activated]
    results = [torch.cat(results, -1), activated * other] if merged else results
    return [each.to(dtype) for each in results]


@glu_backward.on_cpu
def _backward(
    grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool, limit: float, alpha: float, merged: bool
) -> list[Tensor]:
    if limit:
        return glu_backward.reference(grad, gate, up, is_gelu, limit, alpha, merged)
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


def _product(gate: Tensor, up: Tensor, is_gelu: bool, limit: float, alpha: float) -> Tensor:
    if not limit:
        return _activated(gate, is_gelu).mul_(up)
    capped = gate.clamp(max=limit)
    return (alpha * capped).sigmoid_().mul_(capped).mul_(up.clamp(-limit, limit).add_(1))


def _activated(gate: Tensor, is_gelu: bool) -> Tensor:
    return gelu(gate, approximate="tanh") if is_gelu else silu(gate)
