"""Each kernel's two passes beside eager PyTorch, torch.compile and Liger, if that is installed.

The shapes are Llama 3 8B's at 8,192 tokens, in bf16. Usage:

    python -m benchmarks.kernels [--small]
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import print_table
from benchmarks.timing import extra_bytes, median_seconds
from paceline.api import kernels
from paceline.runtime.backend import local_device


class Case(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    liger: Callable[..., Any]
    """It takes Liger's functional module first."""


def plain_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def cases(shrink: int, device: torch.device, dtype: torch.dtype) -> Iterator[Case]:
    tokens, hidden, inner, vocabulary = (n // shrink for n in (8192, 4096, 14336, 128256))
    rows, wide = (tokens, hidden), (tokens, inner)
    targets = torch.randint(vocabulary, (tokens,), device=device)
    angles = torch.rand(tokens, 64, device=device)
    cos, sin = angles.cos(), angles.sin()
    both = [each.repeat(1, 2).to(dtype) for each in (cos, sin)]

    def plain_rope(*queries_and_keys: Tensor) -> list[Tensor]:
        return [
            x * both[0][:, None] + torch.cat([-x[..., 64:], x[..., :64]], -1) * both[1][:, None]
            for x in queries_and_keys
        ]

    def liger_rope(liger: Any, q: Tensor, k: Tensor) -> list[Tensor]:
        given = [x[None].transpose(1, 2) for x in (q, k)] + [x[None] for x in both]
        return [x.transpose(1, 2).squeeze(0) for x in liger.liger_rope(*given)]

    yield Case(
        "RMSNorm",
        [rows, (hidden,)],
        partial(kernels.rms_norm, eps=1e-5),
        plain_norm,
        lambda liger, x, weight: liger.liger_rms_norm(x, weight, 1e-5),
    )
    yield Case(
        "RMSNorm with the residual add",
        [rows, rows, (hidden,)],
        partial(kernels.add_rms_norm, eps=1e-5),
        lambda x, residual, weight: (plain_norm(total := x + residual, weight), total),
        lambda liger, *given: liger.liger_fused_add_rms_norm(*given, 1e-5),
    )
    yield Case(
        "RoPE",
        [(tokens, 32, 128), (tokens, 8, 128)],
        lambda q, k: kernels.rope(q, k, cos, sin),
        plain_rope,
        liger_rope,
    )
    yield Case(
        "SwiGLU",
        [wide, wide],
        kernels.swiglu,
        lambda gate, up: F.silu(gate) * up,
        lambda liger, *given: liger.liger_swiglu(*given),
    )
    yield Case(
        "GeGLU",
        [wide, wide],
        kernels.geglu,
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        lambda liger, *given: liger.liger_geglu(*given),
    )
    yield Case(
        "Cross-entropy",
        [(tokens, vocabulary)],
        lambda logits: kernels.cross_entropy(logits, targets, inplace=True),
        lambda logits: F.cross_entropy(logits.float(), targets),
        lambda liger, logits: liger.liger_cross_entropy(logits, targets, in_place=True),
    )
    yield Case(
        "Linear cross-entropy",
        [rows, (vocabulary, hidden)],
        lambda x, weight: kernels.linear_cross_entropy(x, weight, targets),
        lambda *layer: F.cross_entropy(F.linear(*layer).float(), targets),
        lambda liger, *layer: liger.liger_fused_linear_cross_entropy(*layer, targets),
    )


def measure(function: Callable[..., Any], case: Case, like: Tensor) -> str:
    inputs = [like.new_empty(shape).normal_(0, 0.2).requires_grad_() for shape in case.shapes]

    def results() -> list[Tensor]:
        result = function(*inputs)
        return [result] if isinstance(result, Tensor) else list(result)

    upstream = [torch.randn_like(x) if x.ndim else torch.ones_like(x) for x in results()]

    def both_passes() -> None:
        torch.autograd.grad(results(), inputs, upstream)

    seconds = median_seconds(both_passes, like.device, 5 if "Linear" in case.name else 25)
    return f"{seconds * 1e3:.3f} ({extra_bytes(both_passes, like.device) / 2**20:,.0f})"


def main(is_small: bool) -> None:
    device, rows = local_device(), []
    like = torch.empty(0, device=device, dtype=torch.float32 if is_small else torch.bfloat16)
    has_liger = device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None
    for case in cases(128 if is_small else 1, device, like.dtype):
        compiled = torch.compile(
            case.plain, dynamic=False, backend="aot_eager" if is_small else "inductor"
        )
        contenders = {"Paceline": case.ours, "Eager": case.plain, "torch.compile": compiled}
        if has_liger:
            liger = importlib.import_module("liger_kernel.transformers.functional")
            contenders["Liger"] = partial(case.liger, liger)
        figures = {name: measure(each, case, like) for name, each in contenders.items()}
        rows.append({"Both passes: ms (MiB)": case.name} | figures)
    print_table(rows, *["triton", "liger-kernel"] * has_liger)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="only try the script")
    main(parser.parse_args().small)
