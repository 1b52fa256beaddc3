"""Split the merged QKV projection, with QK-norm and RoPE fused into one pass.

The backward pass writes the gradients of Q, K and V straight into that of the merged projection.
"""

from typing import Any

import torch
from torch import Tensor

from paceline.kernels.dispatch import kernel
from paceline.kernels.function import Function, wide
from paceline.kernels.norm import norm_backward, norm_forward
from paceline.kernels.rope import Rotation, apply_rope


def split_qkv(
    qkv: Tensor,
    kv_heads: int,
    rotation: Rotation,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> tuple[Tensor, ...]:
    """Split (tokens, heads + 2 * kv_heads, head_dim) into Q, K and V, and rotate Q and K.

    With the two weights, each head of Q and K first goes through `rms_norm`.
    """
    return _SplitQkv.run_many(qkv, q_weight, k_weight, *rotation, kv_heads, eps, offset)


class _SplitQkv(Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        kv_heads: int,
        eps: float,
        offset: float,
    ) -> tuple[Tensor, ...]:
        qk, v = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        ctx.save_for_backward(None if q_weight is None else qk, q_weight, k_weight, cos, sin)
        ctx.eps, ctx.offset = eps, offset
        if q_weight is None:  # as a view, V would keep the unrotated Q and K alive
            return tuple(qkv_forward(qk, v, None, None, cos, sin, kv_heads, eps, offset))
        return *qkv_forward(
            qk, None, q_weight, k_weight, cos, sin, kv_heads, eps, offset
        ), v.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (qk, q_weight, k_weight, cos, sin), trains = ctx.saved_tensors, ctx.needs_input_grad[1]
        q_grad, k_grad, v_grad = grads
        results = qkv_backward(
            q_grad, k_grad, v_grad, qk, q_weight, k_weight, cos, sin, ctx.eps, ctx.offset, trains
        )
        return results[0], *(results[1].unbind() if trains else (None, None)), *[None] * 5


@kernel(shared=["q_weight", "k_weight"])
def qkv_forward(
    qk: Tensor,
    v: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    kv_heads: int,
    eps: float,
    offset: float,
) -> list[Tensor]:
    """Q and K from their heads in `qk`, and a copy of `v` if that is given."""
    q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
    if q_weight is not None and k_weight is not None:
        q, k = (
            norm_forward.plain(x, None, w, eps, offset)[0]
            for x, w in ((q, q_weight), (k, k_weight))
        )
    return [*apply_rope.plain(q, k, cos, sin, 1), *([] if v is None else [v.clone()])]


@kernel(shared=["q_weight", "k_weight"], launches=lambda *given: 1 + given[-1])
def qkv_backward(
    q_grad: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    qk: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
    trains: bool,
) -> list[Tensor]:
    """The merged gradient; and those of the two weights as (2, head_dim), if they train."""
    if qk is None or q_weight is None or k_weight is None:
        return [torch.cat([*apply_rope.plain(q_grad, k_grad, cos, sin, -1), v_grad], 1)]
    exact, results = wide(qk.dtype), []  # as in Triton, nothing is rounded between the two steps
    grads = apply_rope.plain(q_grad.to(exact), k_grad.to(exact), cos, sin, -1)
    inputs = qk.split_with_sizes([q_grad.shape[1], k_grad.shape[1]], 1)
    for grad, x, weight in zip(grads, inputs, (q_weight, k_weight), strict=True):
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=exact)
        inverse_rms = (length.square() / x.shape[-1] + eps).rsqrt()
        results.append(norm_backward.plain(grad, None, x, inverse_rms, weight, offset, trains))
    merged = torch.cat([results[0][0], results[1][0], v_grad], 1)
    return [merged, torch.stack([each[1] for each in results])] if trains else [merged]
