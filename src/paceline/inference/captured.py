"""Decode a few sequences on a CPU from a graph, since Python would take half of such a step."""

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
    """Attention and adapters differ from step to step, and so stay live."""

    def __init__(self, forward: Callable[[Tensor, ForwardBatch], Tensor]) -> None:
        self._forward = forward
        self._recordings: dict[tuple[int, bool], _Recording] = {}
        self._now: Any = None

    def __call__(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        self._now, inputs = batch, [tokens, *batch.rotation]
        if (kind := (len(tokens), batch.matmul.apply_adapters is None)) in self._recordings:
            graph, recorded, logits = self._recordings[kind]
            for old, new in zip(recorded, inputs, strict=True):
                old.copy_(new)
            graph.replay()
            return logits
        graph = RecordedGraph()
        attend = graph.live(lambda *given: self._now.attend(*given))
        adapt = batch.matmul.apply_adapters and graph.live(
            lambda *given: self._now.matmul.apply_adapters(*given)
        )
        with graph:
            logits = self._forward(
                tokens, ForwardBatch(batch.rotation, attend, MatmulOptions(apply_adapters=adapt))
            )
        self._recordings[kind] = _Recording(graph, inputs, logits)
        return self._recordings[kind].logits
