"""Decode small batches on a CPU from a captured graph, since Python would take half of the step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from paceline.model.forward_batch import ForwardBatch, MatmulOptions
from paceline.model.request_adapters import LayerFactors
from paceline.runtime.recording import RecordedGraph

MOST_CAPTURED_ROWS = 8


class _Recording(NamedTuple):
    graph: RecordedGraph
    inputs: list[Tensor]
    logits: Tensor


class _LinearLayersOnly:
    """The adapters of a captured batch, none of which has factors for any other kind of layer."""

    runs: Sequence[tuple[slice, LayerFactors]] = ()

    def __init__(self, adapt: Callable[..., None]) -> None:
        self._adapt = adapt

    def __call__(self, layer: Hashable, x: Tensor, y: Tensor) -> None:
        self._adapt(layer, x, y)


class CapturedDecoder:
    """A graph for each batch size. Caches and adapters vary by step, so they run eagerly."""

    def __init__(self, forward: Callable[[Tensor, ForwardBatch], Tensor]) -> None:
        self._forward = forward
        self._recordings: dict[tuple[int, bool], _Recording] = {}
        self._batch: Any = None

    def __call__(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        self._batch, inputs = batch, [tokens, *batch.angles]
        if (key := (len(tokens), batch.matmul.adapters is None)) in self._recordings:
            graph, recorded, logits = self._recordings[key]
            for old, new in zip(recorded, inputs, strict=True):
                old.copy_(new)
            graph.replay()
            return logits
        graph = RecordedGraph()
        attend = graph.live(lambda *args: self._batch.attend(*args))
        recur = batch.recur and graph.live(lambda *args: self._batch.recur(*args))
        adapt = graph.live(lambda *args: self._batch.matmul.adapters(*args))
        options = MatmulOptions(adapters=batch.matmul.adapters and _LinearLayersOnly(adapt))
        recorded_batch = ForwardBatch(batch.rotations, attend, recur, options, is_cached=True)
        with graph:
            logits = self._forward(tokens, recorded_batch)
        self._recordings[key] = _Recording(graph, inputs, logits)
        return self._recordings[key].logits
