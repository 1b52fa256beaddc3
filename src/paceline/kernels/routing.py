"""MoE token permutation: sort tokens by expert and combine their results, with no device sync."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.kernels.dispatch import kernel
from paceline.kernels.function import Function, wide

_SAMPLE_TOKENS = 5


class Routes(NamedTuple):
    """Where each token goes, in a buffer whose rows are in order of expert."""

    places: Tensor
    """(tokens, top_k): the row for each of a token's experts."""
    counts: Tensor
    """(experts,): the number of rows of each expert."""
    rows: int
    """The buffer's length. Rows that no token has are zero padding."""


def route(chosen: Tensor, experts: int, multiple: int = 1) -> Routes:
    """Compute the permutation for `chosen` experts (tokens, top_k). The sort is stable.

    With a `multiple`, each expert's rows are padded to a positive multiple of it.
    """
    choices, rows = chosen.flatten(), chosen.numel()
    counts = choices.new_zeros(experts).index_add_(0, choices, torch.ones_like(choices))
    order = choices.argsort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(rows, device=order.device))
    if multiple > 1:
        padding, rows = multiple - counts % multiple, (rows // multiple + experts) * multiple
        places = places + (padding.cumsum(0) - padding).index_select(0, choices)
        counts = counts + padding
        counts = torch.cat([counts[:-1], rows - counts[:-1].sum(0, keepdim=True)])
    return Routes(places.view_as(chosen), counts, rows)


def permute(x: Tensor, routes: Routes) -> Tensor:
    """Copy each token of `x` (tokens, width) to a row for each of its experts: (rows, width)."""
    return _Permute.run(x, routes.places, routes.rows)


def unpermute(results: Tensor, routes: Routes, shares: Tensor | None = None) -> Tensor:
    """Sum each token's rows, weighted by `shares` (tokens, top_k), back to (tokens, width)."""
    return _Unpermute.run(results, routes.places, shares)


class _Permute(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(places)
        return _spread(x, places, None, None, rows)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return sum_rows(grad, ctx.saved_tensors[0], None)[0], None, None


class _Unpermute(Function):
    @staticmethod
    def forward(ctx: Any, results: Tensor, places: Tensor, shares: Tensor | None) -> Tensor:
        ctx.save_for_backward(places, shares, None if shares is None else results)
        ctx.rows = results.shape[0]
        return sum_rows(results, places, shares)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        places, shares, results = ctx.saved_tensors
        gradients = _spread(grad, places, shares, results, ctx.rows)
        return gradients[0], None, None if shares is None else gradients[1]


def _spread(
    x: Tensor, places: Tensor, shares: Tensor | None, results: Tensor | None, rows: int
) -> list[Tensor]:
    """The buffer, and the dot products if there are `results`."""
    into = (x.new_empty if rows == places.numel() else x.new_zeros)(rows, x.shape[1])
    dots = None if shares is None else torch.empty_like(shares)
    spread_rows(x, places, shares, results, into, dots)
    return [into] if dots is None else [into, dots]


def _sample(*arguments: Tensor | None) -> list[Tensor | None]:
    """Test arguments: a few tokens, whose rows are in reverse order."""
    x, places, shares, *buffers = arguments
    assert x is not None and places is not None
    size = (_SAMPLE_TOKENS, places.shape[1])
    rows = torch.arange(size[0] * size[1], device=places.device).flip(0)
    shares = None if shares is None else shares.new_empty(size)
    if not buffers:
        return [x.new_empty(len(rows), x.shape[1]), rows.view(size), shares]
    into = x.new_empty(len(rows), x.shape[1])
    results = None if buffers[0] is None else into
    return [x.new_empty(size[0], x.shape[1]), rows.view(size), shares, results, into, shares]


@kernel(sample=_sample)
def sum_rows(rows: Tensor, places: Tensor, shares: Tensor | None) -> list[Tensor]:
    """For each token t, the sum over k of `shares[t, k] * rows[places[t, k]]`, taken in fp32."""
    own = rows.index_select(0, places.flatten()).unflatten(0, places.shape).to(wide(rows.dtype))
    return [(own if shares is None else own.mul_(shares[..., None])).sum(1).to(rows.dtype)]


@kernel(mutates=["into", "dots"], sample=_sample)
def spread_rows(
    x: Tensor,
    places: Tensor,
    shares: Tensor | None,
    results: Tensor | None,
    into: Tensor,
    dots: Tensor | None,
) -> None:
    """Write `shares[t, k] * x[t]` to `into[places[t, k]]`: the backward of `sum_rows`.

    With `results`, also write the dot product of `x[t]` and `results[places[t, k]]` to `dots`.
    """
    copies = x[:, None].expand(-1, places.shape[1], -1)
    if results is not None and dots is not None:
        own = results.index_select(0, places.flatten()).unflatten(0, places.shape)
        dots.copy_(own.to(dots.dtype).mul_(copies).sum(2))
    copies = copies if shares is None else (copies * shares[..., None]).to(x.dtype)
    into.index_copy_(0, places.flatten(), copies.flatten(0, 1))
