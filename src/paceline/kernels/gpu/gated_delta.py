"""The gated delta rule, by `fla-core`. It would round fp32 to TF32, so it gets only 16 bits."""

from typing import Any

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from paceline.kernels import gated_delta
from paceline.kernels.gpu.fla import documents, gradients


def delta_forward(
    qkv: Tensor,
    decay: Tensor,
    beta: Tensor,
    states: Tensor | None,
    sizes: list[int],
    lengths: list[int],
) -> list[Tensor]:
    if qkv.itemsize > 2:
        return gated_delta.delta_forward.reference(qkv, decay, beta, states, sizes, lengths)
    inputs = _inputs(qkv, decay, beta, sizes)
    output, last = _rule(
        inputs, lengths, initial_state=states, output_final_state=states is not None
    )
    return [output[0]] if states is None else [output[0], last]


def delta_backward(
    grad: Tensor, qkv: Tensor, decay: Tensor, beta: Tensor, sizes: list[int], lengths: list[int]
) -> list[Tensor]:
    if qkv.itemsize > 2:
        return gated_delta.delta_backward.reference(grad, qkv, decay, beta, sizes, lengths)
    inputs = _inputs(qkv, decay, beta, sizes)
    *heads, g_grad, beta_grad = gradients(lambda *x: _rule(x, lengths)[0], inputs, grad[None])
    return [torch.cat([each[0].flatten(1) for each in heads], 1), -g_grad[0], beta_grad[0]]


def _inputs(qkv: Tensor, decay: Tensor, beta: Tensor, sizes: list[int]) -> list[Tensor]:
    """Q, K, V, the gate's logarithm and beta, as a batch of one row."""
    return [each[None] for each in (*gated_delta.split_heads(qkv, sizes), -decay, beta)]


def _rule(inputs: Any, lengths: list[int], **options: Any) -> Any:
    options |= documents(lengths, inputs[0].device)
    return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **options)
