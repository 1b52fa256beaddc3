"""The B side of LoRA for a merged projection, whose adapters each add to some of its outputs.

A GPU is bound by its launches here, so it takes all adapters in one matmul with a block-diagonal
matrix. A CPU would be bound by the arithmetic on that matrix's zeros, and takes them in turn.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.kernels import dispatch
from paceline.kernels.dispatch import opaque
from paceline.kernels.matmul import Term, matmul
from paceline.runtime.backend import on_device


def low_rank_terms(low: Tensor, b: Tensor, outputs: Sequence[slice], width: int) -> list[Term]:
    """What the adapters add to a result of this `width`.

    `low` is (tokens, adapters * rank), and `b` is (all adapted outputs, rank).
    """
    if dispatch.wants_triton(low):
        return [Term(low, _block_diagonal(b, outputs, width).T)]
    parts = zip(low.chunk(len(outputs), 1), _each_adapter(b, outputs), outputs, strict=True)
    return [Term(own, factor.T, columns) for own, factor, columns in parts]


def low_gradient(grad: Tensor, b: Tensor, outputs: Sequence[slice], scale: float) -> Tensor:
    """The gradient of `low`, times `scale`, from that of the (tokens, width) result."""
    if dispatch.wants_triton(grad):
        return matmul(grad, _block_diagonal(b, outputs, grad.shape[1]), scale)
    parts = zip(_each_adapter(b, outputs), outputs, strict=True)
    return torch.cat([grad[:, columns] @ factor for factor, columns in parts], 1).mul_(scale)


def b_gradient(grad: Tensor, low: Tensor, outputs: Sequence[slice]) -> Tensor:
    if not dispatch.wants_triton(grad):
        parts = zip(low.chunk(len(outputs), 1), outputs, strict=True)
        return torch.cat([matmul(own.T, grad[:, columns]).T for own, columns in parts])
    if len(outputs) == 1:
        return matmul(grad[:, outputs[0]].T, low)
    return _gather_blocks(matmul(grad.T, low), _edges(outputs))[0]


def _each_adapter(b: Tensor, outputs: Sequence[slice]) -> tuple[Tensor, ...]:
    return b.split_with_sizes([columns.stop - columns.start for columns in outputs])


def _block_diagonal(b: Tensor, outputs: Sequence[slice], width: int) -> Tensor:
    """(width, adapters * rank), with each adapter's B at its own outputs and ranks."""
    if len(outputs) == 1 and b.shape[0] == width:
        return b
    blocks: Tensor = _spread_blocks(b, _edges(outputs), width)[0]
    return blocks


def _edges(outputs: Sequence[slice]) -> list[int]:
    return [edge for each in outputs for edge in (each.start, each.stop)]


@opaque(lambda b, edges, width: [b.new_empty(width, len(edges) // 2 * b.shape[1])])
def _spread_blocks(b: Tensor, edges: list[int], width: int) -> list[Tensor]:
    blocks = _blocks(tuple(edges), width, b.device)
    by_output = b if len(b) == width else b.index_select(0, blocks.row_of_output)
    return [(by_output[:, None] * blocks.is_own).flatten(1)]


def _empty_gathered(product: Tensor, edges: list[int]) -> list[Tensor]:
    rank = product.shape[1] // (len(edges) // 2)
    return [product.new_empty(sum(edges[1::2]) - sum(edges[::2]), rank)]


@opaque(_empty_gathered)
def _gather_blocks(product: Tensor, edges: list[int]) -> list[Tensor]:
    """The entries of a matrix of that shape that `_spread_blocks` fills."""
    places = _blocks(tuple(edges), len(product), product.device).places
    return [product.reshape(len(product) * (len(edges) // 2), -1).index_select(0, places)]


class _Blocks(NamedTuple):
    is_own: Tensor
    """(width, adapters, 1): whether the adapter adds to the output."""
    row_of_output: Tensor
    """(width,): the row of B that adds to each output, or any row if none does."""
    places: Tensor
    """For each row of B, its place among the (width * adapters) rows of one rank's width."""


@cache  # and never dropped, since a graph may hold their addresses
def _blocks(edges: tuple[int, ...], width: int, device: torch.device) -> _Blocks:
    outputs = np.arange(width)[:, None]
    is_own = (outputs >= edges[::2]) & (outputs < edges[1::2])
    rows = (is_own.any(1).cumsum() - 1).clip(0)
    arrays = is_own[..., None], rows, np.flatnonzero(is_own)
    return _Blocks(*(on_device(x, device) for x in arrays))
