"""The gated delta rule of Gated DeltaNet (arXiv 2412.06464), on packed documents.

Each value head has a state S of (head_dim, v_dim). For a token's normalized q and k, and its v:

    S = exp(-decay) * S;    u = beta * (v - k @ S);    S += outer(k, u);    output = q @ S

Within a chunk of tokens, all the updates u solve one triangular system, so the rule becomes a few
matmuls for each chunk. The backward pass keeps only the inputs, and solves again.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular, vecdot

from paceline.kernels.dispatch import kernel
from paceline.kernels.function import Function, wide

_CHUNK = 64
_NORM_EPS = 1e-6
_MOST_DECAY = 30.0  # what is left is far below rounding, and less would make slow denormals
_SAMPLE_LENGTHS = [70, 5, 130]


def gated_delta_rule(
    qkv: Tensor, decay: Tensor, beta: Tensor, sizes: list[int], lengths: list[int]
) -> Tensor:
    """The outputs (tokens, v_heads, v_dim) of documents whose states start at zero.

    `qkv` is (tokens, channels), as `split_heads` reads it by `sizes`. `decay`, which is positive
    and in fp32, and `beta` are (tokens, v_heads).
    """
    return _GatedDeltaRule.run(qkv, decay, beta, sizes, lengths)


def split_heads(qkv: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V as (tokens, heads, width), for `sizes` of (key heads, head_dim, v_dim)."""
    heads, width, v_width = sizes
    q, k, v = qkv.tensor_split([heads * width, 2 * heads * width], 1)
    return q.unflatten(1, (-1, width)), k.unflatten(1, (-1, width)), v.unflatten(1, (-1, v_width))


def delta_step(
    qkv: Tensor, decay: Tensor, beta: Tensor, states: Tensor, sizes: list[int]
) -> Tensor:
    """One token of each sequence. `states` (sequences, v_heads, head_dim, v_dim) are updated."""
    q, k, v = split_heads(qkv.to(states.dtype), sizes)
    q, k = (_for_each_value_head(x * _inverse_length(x), v, 1)[:, :, None] for x in (q, k))
    states.mul_((-decay).exp()[..., None, None])
    states.addcmul_(k.mT, beta[..., None, None] * (v[:, :, None] - k @ states))
    return (q @ states * sizes[1] ** -0.5).squeeze(2).to(qkv.dtype)  # type: ignore[no-any-return]


class _GatedDeltaRule(Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, decay: Tensor, beta: Tensor, sizes: list[int], lengths: list[int]
    ) -> Tensor:
        ctx.save_for_backward(qkv, decay, beta)
        ctx.rest = sizes, lengths
        return delta_forward(qkv, decay, beta, None, sizes, lengths)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, decay, beta), (sizes, lengths) = ctx.saved_tensors, ctx.rest
        return *delta_backward(grad, qkv, decay, beta, sizes, lengths), None, None


def _sample(*arguments: Any) -> list[Any]:
    """Test arguments: a few documents that do not fill their chunks."""
    *tensors, sizes, _ = arguments
    counts = {4: len(_SAMPLE_LENGTHS)}  # states have four dimensions
    tensors = [
        None if x is None else x.new_empty(counts.get(x.ndim, sum(_SAMPLE_LENGTHS)), *x.shape[1:])
        for x in tensors
    ]
    return [*tensors, sizes, _SAMPLE_LENGTHS]


def _empty_results(
    qkv: Tensor, decay: Tensor, beta: Tensor, states: Tensor | None, sizes: list[int], *_: Any
) -> list[Tensor]:
    output = qkv.new_empty(*decay.shape, sizes[2])
    return [output] if states is None else [output, torch.empty_like(states)]


_OPTIONS: dict[str, Any] = {"sample": _sample, "positive": ["decay", "beta"], "tolerance": 3e-2}


@kernel(fake=_empty_results, launches=lambda *_: 10, **_OPTIONS)
def delta_forward(
    qkv: Tensor,
    decay: Tensor,
    beta: Tensor,
    states: Tensor | None,
    sizes: list[int],
    lengths: list[int],
) -> list[Tensor]:
    """The outputs; and the documents' last states, if their first `states` are given."""
    results = _empty_results(qkv, decay, beta, states, sizes)
    for document, chunks in enumerate(_chunks(lengths)):
        state = None if states is None else states[document]
        for rows in chunks:
            chunk = _Chunk(qkv[rows], decay[rows], beta[rows], sizes, state)
            results[0][rows] = chunk.output().transpose(0, 1)
            state = chunk.next_state() if states is not None or rows != chunks[-1] else None
        if states is not None and state is not None:
            results[1][document] = state
    return results


def _empty_gradients(grad: Tensor, *inputs: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in inputs[:3]]


@kernel(fake=_empty_gradients, launches=lambda *_: 25, **_OPTIONS)
def delta_backward(
    grad: Tensor, qkv: Tensor, decay: Tensor, beta: Tensor, sizes: list[int], lengths: list[int]
) -> list[Tensor]:
    """The gradients of `qkv`, `decay` and `beta`."""
    qkv_grad, decay_grad, beta_grad = _empty_gradients(grad, qkv, decay, beta)
    targets = *split_heads(qkv_grad, sizes), decay_grad, beta_grad
    for chunks in _chunks(lengths):
        solved, state_grad = list[_Chunk](), None
        for rows in chunks:
            state = solved[-1].next_state() if solved else None
            solved.append(_Chunk(qkv[rows], decay[rows], beta[rows], sizes, state))
        for rows in reversed(chunks):
            parts, state_grad = solved.pop().gradients(grad[rows].transpose(0, 1), state_grad)
            for target, part in zip(targets, parts, strict=True):
                target[rows] = part.transpose(0, 1)
    return [qkv_grad, decay_grad, beta_grad]


def _chunks(lengths: list[int]) -> Iterator[list[slice]]:
    """The rows of each document's chunks."""
    for stop, length in zip(accumulate(lengths), lengths, strict=True):
        yield [slice(top, min(top + _CHUNK, stop)) for top in range(stop - length, stop, _CHUNK)]


class _Chunk:
    """One chunk, solved for its updates. All is (heads, tokens, ...), and a None state is zero."""

    def __init__(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, sizes: list[int], state: Tensor | None
    ) -> None:
        q, k, v = (x.transpose(0, 1) for x in split_heads(qkv.to(wide(qkv.dtype)), sizes))
        self._state, self._beta = state, beta.T[..., None].to(v.dtype)
        self._factors = _inverse_length(q) * sizes[1] ** -0.5, _inverse_length(k)
        self._q, self._k = (
            _for_each_value_head(x * factor, v, 0)
            for x, factor in zip((q, k), self._factors, strict=True)
        )
        total = decay.T.cumsum(1)[..., None]
        self._from_start, self._to_end = _left_after(total), _left_after(total[:, -1:] - total)
        self._between = _left_after(total - total.mT).tril_()
        """(heads, tokens, tokens): how much of an update is left at each later token."""
        self._overlaps = (self._k @ self._k.mT).mul_(self._between).tril_(-1)
        self._errors = (
            v if state is None else v.addcmul(self._k @ state, self._from_start, value=-1)
        )
        self._system = self._beta * self._overlaps
        self._updates = _solve(self._system, self._beta * self._errors, upper=False)

    def output(self) -> Tensor:
        output = self._scores() @ self._updates
        if self._state is not None:
            output.addcmul_(self._q @ self._state, self._from_start)
        return output

    def next_state(self) -> Tensor:
        state = (self._k * self._to_end).mT @ self._updates
        if self._state is not None:
            state.addcmul_(self._state, self._from_start[:, -1:])
        return state

    def gradients(
        self, grad: Tensor, next_grad: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Those of q, k, v, decay and beta, and of the state, from the output's and the next's."""
        q, k, state, updates, scores = self._q, self._k, self._state, self._updates, self._scores()
        grad = grad.to(q.dtype)
        updates_grad = scores.mT @ grad
        if next_grad is not None:
            updates_grad.baddbmm_(k * self._to_end, next_grad)
        solved = _solve(self._system.mT, updates_grad, upper=True)
        scores_grad, system_grad = grad @ updates.mT, (solved @ updates.mT).neg_()
        beta_grad = vecdot(solved, self._errors) + vecdot(system_grad, self._overlaps)
        v_grad = solved.mul_(self._beta)

        # Each decay counts for all pairs of an update before it and a use of that from it on.
        pairs = (scores_grad * scores).addcmul_(system_grad, self._system).tril_(-1)
        total_grad = pairs.sum(1) - pairs.sum(2)
        scores_grad.mul_(self._between)
        system_grad.mul_(self._between).mul_(self._beta).tril_(-1)
        q_grad = scores_grad @ k
        k_grad = (scores_grad.mT @ q).baddbmm_(system_grad + system_grad.mT, k)
        if next_grad is not None:
            to_next = (updates @ next_grad.mT).mul_(self._to_end)
            k_grad += to_next
            total_grad += (along := vecdot(to_next, k))
            total_grad[:, -1] -= along.sum(1)
        state_grad = None
        if state is not None:
            by_q, by_k = grad * self._from_start, v_grad * -self._from_start
            state_grad = (q.mT @ by_q).baddbmm_(k.mT, by_k)
            for x, x_grad, upstream in ((q, q_grad, by_q), (k, k_grad, by_k)):
                x_grad += (part := upstream @ state.mT)
                total_grad -= vecdot(part, x)
            if next_grad is not None:
                state_grad += (passed := next_grad * self._from_start[:, -1:])
                total_grad[:, -1] -= vecdot(passed.flatten(1), state.flatten(1))
        q_grad = _before_norm(q_grad, q, self._factors[0], q.shape[2])
        k_grad = _before_norm(k_grad, k, self._factors[1], 1)
        return [q_grad, k_grad, v_grad, total_grad.flip(1).cumsum(1).flip(1), beta_grad], state_grad

    def _scores(self) -> Tensor:
        return (self._q @ self._k.mT).mul_(self._between)


def _solve(system: Tensor, given: Tensor, upper: bool) -> Tensor:
    """Solve `(I + system) @ x = given`, for a strictly triangular `system`."""
    solution: Tensor = solve_triangular(system, given, upper=upper, unitriangular=True)
    return solution


def _left_after(decay: Tensor) -> Tensor:
    return decay.clamp(0, _MOST_DECAY).neg_().exp_()


def _inverse_length(x: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (length.square() + _NORM_EPS).rsqrt_()


def _for_each_value_head(x: Tensor, v: Tensor, dim: int) -> Tensor:
    repeats = v.shape[dim] // x.shape[dim]
    return x if repeats == 1 else x.repeat_interleave(repeats, dim)


def _before_norm(grad: Tensor, normed: Tensor, factor: Tensor, inverse_square: int) -> Tensor:
    """The gradient before the norm, for a `normed` whose squared length is 1 / `inverse_square`."""
    if (repeats := len(grad) // len(factor)) > 1:
        grad, normed = grad.unflatten(0, (-1, repeats)).sum(1), normed[::repeats]
    return grad.addcmul_(normed, vecdot(grad, normed)[..., None], value=-inverse_square).mul_(
        factor
    )
