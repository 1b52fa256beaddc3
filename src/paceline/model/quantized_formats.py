"""Dequantize weights that were published in FP8, MXFP4, compressed-tensors or bitsandbytes.

Each format is known by the names of the tensors that stand for one matrix.
"""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.spec.errors import UserError
from paceline.spec.model.quantization import PublishedQuantization

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP4 = torch.cat([_E2M1, -_E2M1])
_BNB_STATE = ".quant_state.bitsandbytes__"
_BNB_PARTS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_SCALE_PARTS = ("_scale", "_zero_point", "_shape", "_global_scale", "_g_idx")
ACTIVATION_SCALES = r".*[._](input|output|activation|[qkv])_(global_)?(scale|zero_point)"

Read = Callable[..., Tensor]
"""Takes a stored tensor's name, and optionally a slice of its first dimension."""


class Quantized(NamedTuple):
    """A tensor that several stored ones stand for."""

    shape: tuple[int, ...]
    parts: list[str]
    values: Callable[[Read, slice], Tensor]
    """Dequantizes a slice of its first dimension."""


def find_quantized(
    shapes: Mapping[str, tuple[int, ...]], read: Read, config: PublishedQuantization
) -> dict[str, Quantized]:
    """By the name that each would have if it were not quantized."""
    found = {}

    def present(name: str, suffixes: tuple[str, ...]) -> list[str]:
        return [name + each for each in suffixes if name + each in shapes]

    for stored, shape in shapes.items():
        if _BNB_STATE in stored:
            name, state = stored.partition(_BNB_STATE)[0], json.loads(bytes(read(stored).tolist()))
            values = partial(_bitsandbytes, name, state)
            parts = [name, stored, *present(name, _BNB_PARTS)]
            found[name] = Quantized(tuple(state["shape"]), parts, values)
        elif (name := stored.removesuffix("_blocks")) != stored and f"{name}_scales" in shapes:
            whole = (shape[0], shape[2] * shape[3] * 2, shape[1])
            found[name] = Quantized(whole, [stored, f"{name}_scales"], partial(_mxfp4, name))
        elif (name := stored.removesuffix("_packed")) != stored and f"{name}_scale" in shapes:
            parts = [stored, *present(name, _SCALE_PARTS)]
            has_shape = f"{name}_shape" in shapes
            whole = tuple(read(f"{name}_shape").tolist()) if has_shape else (shape[0], 2 * shape[1])
            found[name] = Quantized(whole, parts, partial(_scaled, name, whole, parts, config))
        elif scales := present(stored, ("_scale_inv", "_scale")):
            parts = [stored, scales[0], *present(stored, _SCALE_PARTS[1:])]
            found[stored] = Quantized(shape, parts, partial(_scaled, stored, shape, parts, config))
        elif stored.endswith(".weight") and (scale := f"{stored[:-6]}SCB") in shapes:
            parts = [stored, scale, *present(stored, ("_format",))]
            found[stored] = Quantized(shape, parts, partial(_int8, stored, scale))
    return found


def _scaled(
    name: str,
    shape: tuple[int, ...],
    parts: list[str],
    config: PublishedQuantization,
    read: Read,
    rows: slice,
) -> Tensor:
    """Floats or integers, with a scale and maybe a zero point for each block of the matrix."""
    codes, scales, bits = read(parts[0], rows), _as_factors(read(parts[1])), 0
    if codes.dtype == torch.int32:
        fitting = (x for x in config.bits if math.ceil(shape[-1] * x / 32) == codes.shape[-1])
        codes = _unpacked(codes, bits := _first(fitting, name), shape[-1])
    elif codes.dtype == torch.uint8 and codes.shape[-1] * 2 == shape[-1]:
        codes = _FP4[_nibbles(codes)]
    elif codes.dtype == torch.uint8 or (config.method == "fp8" and not codes.is_floating_point()):
        raise UserError(f"{name} is quantized in a way that Paceline cannot read.")
    order = read(f"{name}_g_idx").long() if f"{name}_g_idx" in parts else None
    spread = partial(_spread, name, shape, config, rows, order)
    values = codes.float()
    if f"{name}_zero_point" in parts:
        zeros = read(f"{name}_zero_point")
        values -= spread(
            _unpacked(zeros.T, bits, shape[0]).T if zeros.dtype == torch.int32 else zeros
        )
    if f"{name}_global_scale" in parts:
        scales = scales / read(f"{name}_global_scale").float()
    return values.mul_(spread(scales))


def _spread(
    name: str,
    shape: tuple[int, ...],
    config: PublishedQuantization,
    rows: slice,
    order: Tensor | None,
    grid: Tensor,
) -> Tensor:
    """Each value's own entry of a `grid` that has one for each block, for a slice of the tensor."""
    if grid.numel() == 1:
        return grid.float().reshape(())
    grid = grid.float().reshape(*grid.shape, *[1] * (len(shape) - grid.ndim))
    sizes, counts = shape[-2:], grid.shape[-2:]
    even = (sizes[0] // counts[0], sizes[1] // counts[1])
    fitting = (x for x in (*config.blocks, even) if counts == _grid_shape(sizes, x))
    (height, width), places = _first(fitting, name), torch.arange(sizes[0])
    grid, places = (grid[rows], places) if len(shape) == 3 else (grid, places[rows])
    columns = torch.arange(sizes[1]) // width if order is None or order.min() < 0 else order
    return grid.index_select(-2, places // height).index_select(-1, columns)


def _grid_shape(sizes: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return tuple(math.ceil(size / max(each, 1)) for size, each in zip(sizes, block, strict=True))


def _first(options: Any, name: str) -> Any:
    if (option := next(options, None)) is None:
        raise UserError(f"The scales or the packing of {name} do not fit quantization_config.")
    return option


def _as_factors(scales: Tensor) -> Tensor:
    """Scales in fp32. Bytes are the exponents of the MX formats."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _nibbles(packed: Tensor) -> Tensor:
    """Each byte's two halves as indices, the low one first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` signed integers of each row, from the low bits of its words on."""
    data = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 1)).short()
    byte, shift = torch.arange(count) * bits // 8, (torch.arange(count) * bits % 8).short()
    both = data[..., byte] | data[..., byte + 1] << 8
    return (both >> shift & (1 << bits) - 1) - (1 << bits - 1)


def _mxfp4(name: str, read: Read, experts: slice) -> Tensor:
    """gpt-oss's experts, whose blocks of 32 run along the inputs."""
    blocks, scales = read(f"{name}_blocks", experts), read(f"{name}_scales", experts)
    return _FP4[_nibbles(blocks)].mul_(_as_factors(scales)[..., None]).flatten(2).mT


def _int8(name: str, scale: str, read: Read, rows: slice) -> Tensor:
    return read(name, rows).float().mul_(read(scale, rows).float()[:, None] / 127)


def _bitsandbytes(name: str, state: Mapping[str, Any], read: Read, rows: slice) -> Tensor:
    """NF4 or FP4, in blocks of the flattened tensor, whose scales may be quantized in turn."""
    scales, (_, *rest) = read(f"{name}.absmax"), state["shape"]
    start, stop = rows.start * math.prod(rest), rows.stop * math.prod(rest)
    blocks = torch.arange(start // state["blocksize"], math.ceil(stop / state["blocksize"]))
    scales = scales[blocks]
    if "nested_blocksize" in state:
        outer = read(f"{name}.nested_absmax")[blocks // state["nested_blocksize"]]
        scales = read(f"{name}.nested_quant_map")[scales.int()] * outer + state["nested_offset"]
    packed = read(name).view(torch.uint8).flatten()[start // 2 : math.ceil(stop / 2)]
    codes = _nibbles(packed[:, None]).flip(1).flatten()[start % 2 :][: stop - start]
    factors = scales.repeat_interleave(state["blocksize"])[start % state["blocksize"] :]
    return (read(f"{name}.quant_map")[codes] * factors[: stop - start]).view(-1, *rest)
