"""Decode small batches on a CPU from a captured graph, since Python would take half of the step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from paceline.model.forward_batch import ForwardBatch, MatmulOptions
from paceline.runtime.recording import RecordedGraph

MOST_CAPTURED_ROWS = 8


class _Recording(NamedTuple):
    graph: RecordedGraph
    inputs: list[Tensor]
    logits: Tensor


class CapturedDecoder:
    """A graph for each batch size. Attention and adapters vary by step, so they run eagerly."""

    def __init__(self, forward: Callable[[Tensor, ForwardBatch], Tensor]) -> None:
        self._forward = forward
        self._recordings: dict[tuple[int, bool], _Recording] = {}
        self._batch: Any = None

    def __call__(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        self._batch, inputs = batch, [tokens, *batch.rotation]
        if (key := (len(tokens), batch.matmul.apply_adapters is None)) in self._recordings:
            graph, recorded, logits = self._recordings[key]
            for old, new in zip(recorded, inputs, strict=True):
                old.copy_(new)
            graph.replay()
            return logits
        graph = RecordedGraph()
        attend = graph.live(lambda *args: self._batch.attend(*args))
        adapt = batch.matmul.apply_adapters and graph.live(
            lambda *args: self._batch.matmul.apply_adapters(*args)
        )
        recorded_batch = ForwardBatch(batch.rotation, attend, MatmulOptions(apply_adapters=adapt))
        with graph:
            logits = self._forward(tokens, recorded_batch)
        self._recordings[key] = _Recording(graph, inputs, logits)
        return self._recordings[key].logits
