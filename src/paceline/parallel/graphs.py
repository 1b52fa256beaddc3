"""Run a micro-batch's passes through the decoder from graphs, a pair for each padded size.

The output layer and the loss run eagerly between the two. They are a few dozen launches, and so
the graphs depend neither on the objective nor on the number of targets.
"""

import gc
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.model.context import Context
from paceline.model.decoder import Decoder
from paceline.runtime.backend import CaptureFailed, Graph, backend_of
from paceline.runtime.stopwatch import phase

_LEAST_MULTIPLE, _SIZES_PER_DOUBLING = 64, 8
_MOST_SIZES = 64


def padded_size(count: int) -> int:
    """The next of the sizes that graphs are captured for. It is at most an eighth or 63 more."""
    multiple = max((1 << count.bit_length() - 1) // _SIZES_PER_DOUBLING, _LEAST_MULTIPLE)
    return -(-count // multiple) * multiple


class _Captured(NamedTuple):
    forward: Graph
    backward: Graph
    inputs: list[Tensor]
    hidden: Tensor
    hidden_grad: Tensor
    balance_sums: Tensor | None


class CapturedPasses:
    """A size runs eagerly the first time, which builds its kernels, and is captured the second."""

    def __init__(self, decoder: Decoder, device: torch.device) -> None:
        self._decoder, self._pool = decoder, backend_of(device).graph_pool()
        self._graphs: dict[Hashable, _Captured] = {}
        self._seen: set[Hashable] = set()
        self.warm_ups = 0
        """How many micro-batches have been slow for being the first or second of their size."""

    def __call__(self, tokens: Tensor, context: Context) -> Tensor:
        """Both passes. Gives the loss."""
        inputs = [tokens, *context.tensors]
        key = (*(each.shape for each in inputs), context.constants)
        if captured := self._graphs.get(key):
            return self._replay(captured, inputs, context)
        has_room = len(self._graphs) < _MOST_SIZES
        self.warm_ups += has_room
        if has_room and key in self._seen:
            try:
                self._graphs[key], loss = self._capture(inputs, context)
            except Exception as error:
                raise CaptureFailed(f"{type(error).__name__}: {error}".splitlines()[0]) from None
            return loss
        if has_room:
            self._seen.add(key)
        with phase("forward"):
            eager: Tensor = self._decoder(tokens, context)
        with phase("backward"):
            eager.backward()
        return eager.detach()

    def _capture(self, inputs: list[Tensor], context: Context) -> tuple[_Captured, Tensor]:
        gc.collect()  # an older autograd graph would tie the parameters to another stream
        with phase("forward"):
            forward, hidden = self._pool.capture(
                lambda: self._decoder.hidden_states(inputs[0], context)
            )
            loss, hidden_grad = self._read_out(hidden, context)
        with phase("backward"):
            backward, _ = self._pool.capture(lambda: hidden.backward(hidden_grad))
        forward.release()
        backward.release()
        sums = context.balance.sums if context.balance else None
        if context.balance:  # this micro-batch's own must outlast the graph's next replay
            context.balance.sums = context.balance.sums.clone()
        return _Captured(forward, backward, inputs, hidden.detach(), hidden_grad, sums), loss

    def _replay(self, captured: _Captured, inputs: list[Tensor], context: Context) -> Tensor:
        with phase("forward"):
            for fixed, new in zip(captured.inputs, inputs, strict=True):
                fixed.copy_(new)
            captured.forward.replay()
            loss, hidden_grad = self._read_out(captured.hidden, context)
        with phase("backward"):
            captured.hidden_grad.copy_(hidden_grad)
            captured.backward.replay()
        if context.balance and captured.balance_sums is not None:
            context.balance.sums.copy_(captured.balance_sums)
        captured.forward.release()
        captured.backward.release()
        return loss

    def _read_out(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient for the last hidden states."""
        leaf = hidden.detach().requires_grad_()
        loss = context.read_out(leaf, self._decoder.output_layer())
        loss.backward()
        assert leaf.grad is not None
        return loss.detach(), leaf.grad
