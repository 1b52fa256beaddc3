"""Causal variable-length attention over packed documents."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from paceline.kernels.dispatch import opaque
from paceline.kernels.embedding import gather_rows
from paceline.kernels.function import Function, wide
from paceline.runtime import compat, cpu
from paceline.runtime.backend import CaptureFailed, backend_of

_Runs = Sequence[tuple[int, int, int]]
"""(documents, query length, key length) for each group of adjacent documents of equal length."""

_ROUND_LENGTH = 512
_LEAST_STATIC_DOCUMENTS = 16


class AttentionKernels:
    """An attention backend. This default calls PyTorch's SDPA for each document."""

    name = "PyTorch's SDPA"

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        packed: "PackedAttention",
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """`k` and `v` hold each document's keys and values, after those of its shared prefix."""
        if backend_of(q.device).kind == "cpu":
            return _CpuAttention.run(q, k, v, sinks, *packed.cu_seqlens, window)
        return _by_document(q, k, v, packed, window, sinks)


class PackedAttention:
    """Attention and its metadata (`cu_seqlens`) for one batch of packed documents."""

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        prefixes: Mapping[int, int] | None = None,
        kernels: AttentionKernels | None = None,
        static_keys: int | None = None,
    ) -> None:
        """`prefixes` maps a document to its shared prefix, another document that it attends to.

        For a CUDA graph, `static_keys` is the length to pad the keys to, by repeating the last
        token, which must be padding. Similar batches then have the same host constants.
        """
        self._kernels, backend = kernels or AttentionKernels(), backend_of(device)
        queries, prefixes = list(lengths), prefixes or {}
        keys = [
            own + (lengths[prefixes[n]] if n in prefixes else 0) for n, own in enumerate(queries)
        ]
        self.key_rows = None
        """The token index of each key, if documents share prefixes."""
        if prefixes:
            own = np.split(np.arange(sum(queries)), np.cumsum(queries)[:-1])
            rows = [own[x] for n in range(len(own)) for x in (prefixes.get(n), n) if x is not None]
            extra = (static_keys or sum(keys)) - sum(keys)
            keys[-1] += extra
            self.key_rows = backend.upload(np.concatenate([*rows, own[-1][-1:].repeat(extra)]))
        # cuDNN builds its kernel anew for each shape, which pays only for those that recur.
        is_batch = not prefixes and len({*queries}) == 1 and queries[0] % _ROUND_LENGTH == 0
        self.batch_length = queries[0] if is_batch else None
        """The documents' common length, if they form a regular batch."""
        self.max_seqlen = max(queries), max(keys)
        if static_keys is not None:
            count = max(1 << (len(queries) - 1).bit_length(), _LEAST_STATIC_DOCUMENTS)
            queries, keys = (each + [0] * (count - len(each)) for each in (queries, keys))
            self.max_seqlen = sum(queries), sum(keys)
        both = np.cumsum([[0, *queries], [0, *keys]], axis=1, dtype=np.int32)
        self.cu_seqlens = backend.upload(both[0]), backend.upload(both[1])
        """The cumulative lengths of the queries and of the keys, each (documents + 1,)."""
        self.runs = _runs(*both) if static_keys is None else None

    @property
    def tensors(self) -> list[Tensor]:
        """The device tensors that describe the batch. `constants` has the rest."""
        return [*self.cu_seqlens, *([] if self.key_rows is None else [self.key_rows])]

    @property
    def constants(self) -> tuple[object, ...]:
        return self.max_seqlen, self.batch_length

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend over (tokens, heads, head_dim). `window` counts the token itself.

        `sinks` (heads,) are logits that take a share of each softmax, and have no values.
        """
        if self.key_rows is not None:
            k, v = gather_rows(k, self.key_rows), gather_rows(v, self.key_rows)
        return self._kernels(q, k, v, self, window, sinks)


@compat.disable_compile
def _by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packed: PackedAttention,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    if packed.runs is None:
        raise CaptureFailed("attention without FlashAttention needs the lengths on the host")
    return portable_attention(q, k, v, packed.runs, window, sinks)


def portable_attention(
    q: Tensor, k: Tensor, v: Tensor, runs: _Runs, window: int | None, sinks: Tensor | None = None
) -> Tensor:
    # With grouped queries, a GPU would fall back on the kernel that holds all the scores.
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    outputs = []
    for (qs,), (ks, vs) in _each_run(runs, [q], [k, v]):
        output = masked_attention(qs, ks, vs, _mask(qs, ks, window), sinks)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """SDPA on (documents, heads, length, head_dim), with an additive mask or else a causal one."""
    if sinks is not None:  # each is the mask's entry for one more key, whose values are zero
        shape = q.shape[2], k.shape[2]
        mask = q.new_full(shape, -torch.inf).triu_(1) if mask is None else mask
        column = sinks.to(q.dtype)[:, None, None].expand(-1, shape[0], 1)
        mask = torch.cat([mask.expand(len(sinks), *shape), column], 2)[None]
        k, v = (pad(each, (0, 0, 0, 1)) for each in (k, v))
    is_grouped = q.shape[1] != k.shape[1]
    return scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, enable_gqa=is_grouped
    )


def add_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> None:
    """Give the sinks their share of `output` and of `logsumexp` (tokens, heads), in place.

    From these two, FlashAttention's backward pass then gives the right gradients of Q, K and V.
    """
    output.mul_((logsumexp - sinks).sigmoid_()[..., None])
    logsumexp.copy_(logsumexp.logaddexp(sinks))


def sinks_gradient(grad: Tensor, output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    along = (grad * output).sum(2, dtype=logsumexp.dtype)
    return -((sinks - logsumexp).exp() * along).sum(0).to(sinks.dtype)


class _CpuAttention(Function):
    """SDPA's CPU kernels. Plain autograd would save each call's output as well as the whole."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        cu_q: Tensor,
        cu_k: Tensor,
        window: int | None,
    ) -> Tensor:
        output, logsumexp = _attend(q, k, v, cu_q, cu_k, window)
        if sinks is not None:
            add_sinks(output, logsumexp, sinks)
        ctx.save_for_backward(q, k, v, output, logsumexp, sinks)
        ctx.rest = cu_q, cu_k, window
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, logsumexp, sinks = ctx.saved_tensors
        gradients = _attend_backward([grad, q, k, v, output, logsumexp], *ctx.rest)
        sinks_grad = None if sinks is None else sinks_gradient(grad, output, logsumexp, sinks)
        return *gradients, sinks_grad, None, None, None


def _empty_results(q: Tensor, *_: Any) -> list[Tensor]:
    return [q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=wide(q.dtype))]


def _empty_gradients(given: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in given[1:4]]


@opaque(_empty_results, reads_values=True)
def _attend(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, window: int | None
) -> list[Tensor]:
    results, runs = _empty_results(q), _runs(cu_q, cu_k)
    q, k, v = (x.contiguous() for x in (q, k, v))
    for (qs, output, logsumexp), (ks, vs) in _each_run(runs, [q, *results], [k, v]):
        mask = _mask(qs, ks, window)
        parts = cpu.attention(qs, ks, vs, is_causal=mask is None, attn_mask=mask)
        output.copy_(parts[0])
        logsumexp.copy_(parts[1])
    return results


@opaque(_empty_gradients, reads_values=True)
def _attend_backward(
    given: list[Tensor], cu_q: Tensor, cu_k: Tensor, window: int | None
) -> list[Tensor]:
    """The gradients of q, k and v. `given` is (output gradient, q, k, v, output, logsumexp)."""
    grad, q, k, v, *results = (x.contiguous() for x in given)
    gradients, runs = _empty_gradients(given), _runs(cu_q, cu_k)
    by_query, by_key = [gradients[0], grad, q, *results], [k, v, *gradients[1:]]
    for (q_grad, grads, qs, *kept), (ks, vs, *kv_grads) in _each_run(runs, by_query, by_key):
        mask = _mask(qs, ks, window)
        parts = cpu.attention_backward(grads, qs, ks, vs, *kept, 0.0, mask is None, attn_mask=mask)
        for gradient, part in zip((q_grad, *kv_grads), parts, strict=True):
            gradient.copy_(part)
    return gradients


def _runs(cu_q: Any, cu_k: Any) -> _Runs:
    """Group documents by length, from two `cu_seqlens` on the host."""
    pairs = zip(*((each[1:] - each[:-1]).tolist() for each in (cu_q, cu_k)), strict=True)
    return [(len(list(same)), q, k) for (q, k), same in itertools.groupby(pairs) if q]


def _each_run(
    runs: _Runs, by_query: Sequence[Tensor], by_key: Sequence[Tensor]
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Views of (tokens, heads, head_dim) as (documents, heads, length, head_dim)."""

    def views(tensors: Sequence[Tensor], side: int) -> Iterator[list[Tensor]]:
        sizes = [run[0] * run[side] for run in runs]
        for run, *parts in zip(runs, *(x.split(sizes) for x in tensors), strict=True):
            yield [part.unflatten(0, (run[0], run[side])).transpose(1, 2) for part in parts]

    return zip(views(by_query, 1), views(by_key, 2), strict=True)


def _mask(q: Tensor, k: Tensor, window: int | None) -> Tensor | None:
    """The additive mask, aligned to the bottom right, or None if `is_causal` is enough."""
    queries, keys = q.shape[2], k.shape[2]
    if queries == keys and (window is None or keys <= window):
        return None
    mask = q.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
    if window is not None and window < keys:
        mask += torch.full_like(mask, -torch.inf).tril_(keys - queries - window)
    return mask
