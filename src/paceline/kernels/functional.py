"""The public layer kernels, which take any leading dimensions and check their inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.kernels import norm
from paceline.kernels.glu import glu
from paceline.kernels.rope import Rotation, rotate
from paceline.spec.errors import UserError
from paceline.spec.model.feed_forward import GEGLU, SWIGLU


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension."""
    require_shape("weight", weight, x.shape[-1:], x)
    return norm.rms_norm(as_rows(x), weight, eps).view(x.shape)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return `rms_norm(x + residual, weight)` and that sum, in one pass."""
    require_shape("residual", residual, x.shape, x)
    require_shape("weight", weight, x.shape[-1:], x)
    normed, total = norm.add_rms_norm(*_rows_of_both(x, residual), weight, eps)
    return normed.view(x.shape), total.view(x.shape)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate q and k, (..., heads, head_dim), by each token's own angles, (..., head_dim / 2).

    Channel i is paired with i + head_dim / 2. The angles get no gradient.
    """
    if q.ndim < 3 or k.ndim < 3 or q.shape[-1] % 2:
        raise UserError(f"q and k must be (..., heads, an even head_dim), and q is {[*q.shape]}.")
    require_shape("k", k, (*q.shape[:-2], k.shape[-2], q.shape[-1]), q)
    for name, angles in (("cos", cos), ("sin", sin)):
        require_shape(name, angles, (*q.shape[:-2], q.shape[-1] // 2), q)
    q_rot, k_rot = rotate(q.flatten(0, -3), k.flatten(0, -3), Rotation(as_rows(cos), as_rows(sin)))
    return q_rot.view(q.shape), k_rot.view(k.shape)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, which keeps only its inputs for the backward pass."""
    require_shape("up", up, gate.shape, gate)
    return glu(*_rows_of_both(gate, up), SWIGLU).view(gate.shape)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`, which keeps only its inputs for the backward pass."""
    require_shape("up", up, gate.shape, gate)
    return glu(*_rows_of_both(gate, up), GEGLU).view(gate.shape)


def require_shape(name: str, x: Tensor, shape: Sequence[int], beside: Tensor) -> None:
    """Check a shape and device, since a kernel would read past the end of a small tensor."""
    if tuple(x.shape) != tuple(shape) or x.device != beside.device:
        raise UserError(
            f"{name} must have shape {[*shape]} and be on {beside.device}. "
            f"It has {[*x.shape]}, and is on {x.device}."
        )


def as_rows(x: Tensor) -> Tensor:
    if not (x.ndim and x.shape[-1] and x.is_floating_point()):
        raise UserError(f"Rows of floats are needed, and not {x.dtype} of shape {[*x.shape]}.")
    return x.reshape(-1, x.shape[-1])


def _rows_of_both(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(a.dtype, b.dtype)
    return as_rows(a).to(dtype), as_rows(b).to(dtype)
