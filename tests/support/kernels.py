"""Hold a kernel against plain PyTorch in float64."""

from functools import partial

import torch

from paceline.kernels import dispatch
from tests.support.oracle import error

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


def interpret(patch):
    """Send CPU tensors to Triton. `patch` is such as `setattr`."""
    from triton.runtime import interpreter

    patch(dispatch, "wants_triton", lambda x: x.dtype != torch.float64)
    patch(interpreter, "_convert_float", partial(_rounded_to_nearest, interpreter._convert_float))


def _rounded_to_nearest(convert, values, source, dtype, rounding):
    """As a GPU casts to float8. The interpreter would cut the last bits off."""
    kinds = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
    if dtype.name not in kinds:
        return convert(values, source, dtype, rounding)
    return torch.tensor(values).to(kinds[dtype.name]).view(torch.uint8).numpy()


def random(device, dtype, *shape, layout="dense", scale=1.0):
    """`rows apart` has a gap after each row, and `strided` one after each value."""
    padded = {"dense": shape, "rows apart": (*shape[:-1], shape[-1] + 3), "strided": (*shape, 2)}
    values = (scale * torch.randn(padded[layout], device=device)).to(dtype)
    return (values[..., 0] if layout == "strided" else values[..., : shape[-1]]).requires_grad_()


def assert_close_to_float64(fused, plain, *inputs, expanded=False):
    """The results and gradients. A second backward, and the caller, must find nothing changed."""
    tolerance = TOLERANCES[inputs[0].dtype]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    actual, expected = _several(fused(*inputs)), _several(plain(*wide))
    upstream = [torch.randn_like(each) for each in actual]
    if expanded:
        upstream = [each[..., :1].expand_as(each) if each.ndim else each for each in upstream]
    before = [each.double() for each in upstream]
    wanted = torch.autograd.grad(expected, wide, before)
    assert all(error(*pair) <= tolerance for pair in zip(actual, expected, strict=True))
    for is_first in (True, False):
        gradients = torch.autograd.grad(actual, inputs, upstream, retain_graph=is_first)
        errors = [error(*pair) for pair in zip(gradients, wanted, strict=True)]
        assert all(each <= tolerance for each in errors), errors
    for each, copy in zip([*inputs, *upstream], wide + before, strict=True):
        assert each.double().equal(copy)


def _several(result):
    return result if isinstance(result, tuple) else (result,)
