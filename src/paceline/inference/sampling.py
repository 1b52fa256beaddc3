"""Sample each sequence's next token.

Sampling inverts the CDF, in the vocabulary's own order, at a uniform number that depends only on
the seed and the position. So the rest of the batch can change a token only if rounding moves a
boundary past that number.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from paceline.inference.options import Sampling
from paceline.runtime.backend import backend_of, indices_on, on_device

_LEAST_TEMPERATURE, _LIKELY_ENOUGH = 1e-6, 256


class Draw(NamedTuple):
    sampling: Sampling
    uniform: float
    allowed: NDArray[np.bool_] | None = None


class Choice(NamedTuple):
    token: int
    logprob: float
    """Under the raw logits. It is NaN if they were not finite."""
    sampling_logprob: float
    """After the temperature, the truncation and any grammar."""
    top: dict[int, float]


def uniform(seed: int, choice: int, place: int) -> float:
    return (xxhash.xxh3_64_intdigest(b"%d %d" % (choice, place), seed % 2**64) >> 40) / 2**24


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Choice]:
    """Sample each row of `logits` (sequences, vocabulary). Rows are grouped by their settings."""
    logprobs, alike, device = logits.log_softmax(1), defaultdict(list), logits.device
    for row, (sampling, _, _) in enumerate(draws):
        alike[sampling.temperature, sampling.top_k, sampling.top_p].append(row)
    tokens = logits.new_empty(len(draws), dtype=torch.int64)
    drawn = logits.new_zeros(len(draws))
    for (temperature, top_k, top_p), some in alike.items():
        theirs, rows = [draws[row] for row in some], indices_on(some, device)
        scores = _allowed(logprobs if len(alike) == 1 else logprobs[rows], theirs)
        if temperature < _LEAST_TEMPERATURE:
            tokens[rows] = scores.argmax(1)
        else:
            weights = _truncated((scores / temperature).softmax(1), top_k, top_p)
            tokens[rows], drawn[rows] = _picked(weights, theirs)
    counts = {row: n for row, each in enumerate(draws) if (n := each.sampling.top_logprobs)}
    listed = logprobs[indices_on([*counts], device)]
    top = listed.topk(min(max(counts.values(), default=0), logits.shape[1]), 1)
    results = (tokens, logprobs.gather(1, tokens[:, None])[:, 0], drawn, top.indices, top.values)
    *columns, top_ids, top_values = (x.tolist() for x in backend_of(device).download(*results))
    tops: list[dict[int, float]] = [{} for _ in draws]
    for (row, count), ids, values in zip(counts.items(), top_ids, top_values, strict=True):
        tops[row] = dict(zip(ids[:count], values, strict=False))
    return list(map(Choice, *columns, tops))


def _picked(weights: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-probability under these weights."""
    totals, backend = weights.cumsum(1), backend_of(weights.device)
    uniforms = backend.upload(np.array([[each.uniform] for each in draws], np.float32))
    chosen = torch.searchsorted(totals, totals[:, -1:] * uniforms, right=True)
    chosen.clamp_(max=totals.shape[1] - 1)
    # A GPU adds in a tree, so its running sum can rise by a rounding step at a weight of 0.
    is_ruled_out = weights.gather(1, chosen) == 0
    if backend.is_asynchronous or is_ruled_out.any():
        chosen = weights.argmax(1, keepdim=True).where(is_ruled_out, chosen)
    return chosen[:, 0], (weights.gather(1, chosen)[:, 0] / totals[:, -1]).log()


def _allowed(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    """The scores, with -inf for what a row's grammar rules out."""
    masks = {row: each.allowed for row, each in enumerate(draws) if each.allowed is not None}
    if not masks:
        return scores
    allowed = on_device(np.stack([*masks.values()]), scores.device)
    rows = indices_on([*masks], scores.device)
    return scores.index_copy(0, rows, scores[rows].where(allowed, -math.inf))


def _truncated(weights: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Apply top-k and then top-p, as transformers does. Tokens that tie are kept together."""
    size = weights.shape[1]
    top_k = min(top_k or size, size)
    if top_k == size and top_p == 1:
        return weights
    # Sorting is slow, so only the rows that need it are sorted, unless finding them means a wait.
    enough = size if backend_of(weights.device).is_asynchronous else min(_LIKELY_ENOUGH, size)
    top = weights.topk(top_k if top_k < size else enough, 1).values
    wanted = top_p * (top if top_k < size else weights).sum(1, keepdim=True)
    least = top[:, -1:] if top_p == 1 else _least_within(top, wanted)
    if enough < top_k == size:
        flat = (top.sum(1, keepdim=True) < wanted)[:, 0].nonzero()[:, 0]
        least[flat] = _least_within(weights[flat].sort(1, descending=True).values, wanted[flat])
    return weights.where(weights >= least, 0)


def _least_within(likeliest_first: Tensor, wanted: Tensor) -> Tensor:
    place = torch.searchsorted(likeliest_first.cumsum(1), wanted)
    return likeliest_first.gather(1, place.clamp_(max=likeliest_first.shape[1] - 1))
