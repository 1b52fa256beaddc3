"""CUDA graphs of the decoder's forward and backward passes, one pair per padded size.

The output layer and the loss run eagerly between the two. They are a few dozen launches, and so
the graphs depend neither on the loss nor on the number of targets.
"""

import gc
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.model.causal_lm import CausalLM
from paceline.parallel.inputs import Inputs
from paceline.parallel.loss import LossHead
from paceline.runtime.backend import CaptureFailed, Graph, backend_of
from paceline.runtime.stopwatch import phase

_MOST_SIZES = 64


class _Captured(NamedTuple):
    forward: Graph
    backward: Graph
    inputs: list[Tensor]
    hidden: Tensor
    hidden_grad: Tensor
    balance_sums: Tensor | None


class CapturedPasses:
    """The graphs of one model. A size runs eagerly once, to warm up, and is then captured."""

    def __init__(self, model: CausalLM, device: torch.device) -> None:
        self._model, self._pool = model, backend_of(device).graph_pool()
        self._graphs: dict[Hashable, _Captured] = {}
        self._seen: set[Hashable] = set()
        self.warm_ups = 0
        """The number of micro-batches so far that were slowed by a warm-up or a capture."""

    def __call__(self, batch: Inputs, head: LossHead) -> Tensor:
        """Run forward and backward, and return the loss."""
        tensors, constants = batch.batch.graph_inputs()
        inputs = [batch.tokens, *tensors]
        key = (*(each.shape for each in inputs), constants)
        if captured := self._graphs.get(key):
            return self._replay(captured, inputs, batch, head)
        has_room = len(self._graphs) < _MOST_SIZES
        self.warm_ups += has_room
        if has_room and key in self._seen:
            try:
                self._graphs[key], loss = self._capture(inputs, batch, head)
            except Exception as error:
                raise CaptureFailed(f"{type(error).__name__}: {error}".splitlines()[0]) from None
            return loss
        if has_room:
            self._seen.add(key)
        with phase("forward"):
            hidden = self._model(batch.tokens, batch.batch)
            eager = head(hidden, self._model.output_layer(), batch.targets)
        with phase("backward"):
            eager.backward()
        return eager.detach()

    def _capture(
        self, inputs: list[Tensor], batch: Inputs, head: LossHead
    ) -> tuple[_Captured, Tensor]:
        gc.collect()  # an older autograd graph would tie the parameters to another stream
        with phase("forward"):
            forward, hidden = self._pool.capture(lambda: self._model(batch.tokens, batch.batch))
            loss, hidden_grad = self._loss(hidden, batch, head)
        with phase("backward"):
            backward, _ = self._pool.capture(lambda: hidden.backward(hidden_grad))
        forward.release()
        backward.release()
        sums = batch.balance.sums if batch.balance else None
        if batch.balance:  # this micro-batch's own must outlast the graph's next replay
            batch.balance.sums = batch.balance.sums.clone()
        return _Captured(forward, backward, inputs, hidden.detach(), hidden_grad, sums), loss

    def _replay(
        self, captured: _Captured, inputs: list[Tensor], batch: Inputs, head: LossHead
    ) -> Tensor:
        with phase("forward"):
            for fixed, new in zip(captured.inputs, inputs, strict=True):
                fixed.copy_(new)
            captured.forward.replay()
            loss, hidden_grad = self._loss(captured.hidden, batch, head)
        with phase("backward"):
            captured.hidden_grad.copy_(hidden_grad)
            captured.backward.replay()
        if batch.balance and captured.balance_sums is not None:
            batch.balance.sums.copy_(captured.balance_sums)
        captured.forward.release()
        captured.backward.release()
        return loss

    def _loss(self, hidden: Tensor, batch: Inputs, head: LossHead) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient for the last hidden states."""
        leaf = hidden.detach().requires_grad_()
        loss = head(leaf, self._model.output_layer(), batch.targets)
        loss.backward()
        assert leaf.grad is not None
        return loss.detach(), leaf.grad
