"""Decode a few sequences on a CPU from a graph, since Python would take half of such a step."""

from typing import Any, NamedTuple

from torch import Tensor

from paceline.model.context import Context
from paceline.model.decoder import Decoder
from paceline.runtime.recording import RecordedGraph

MOST_CAPTURED_ROWS = 8


class _Recording(NamedTuple):
    graph: RecordedGraph
    inputs: list[Tensor]
    logits: Tensor


class CapturedDecoder:
    """Attention and adapters differ from step to step, and so stay live."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._recordings: dict[tuple[int, bool], _Recording] = {}
        self._now: Any = None

    def __call__(self, tokens: Tensor, context: Context) -> Tensor:
        self._now, inputs = context, [tokens, *context.rotation]
        if (kind := (len(tokens), context.adapt is None)) in self._recordings:
            graph, recorded, logits = self._recordings[kind]
            for old, new in zip(recorded, inputs, strict=True):
                old.copy_(new)
            graph.replay()
            return logits
        graph = RecordedGraph()
        attend = graph.live(lambda *given: self._now.attend(*given))
        adapt = context.adapt and graph.live(lambda *given: self._now.adapt(*given))
        with graph:
            logits = self._decoder(
                tokens, Context(context.rotation, attend, context.read_out, adapt=adapt)
            )
        self._recordings[kind] = _Recording(graph, inputs, logits)
        return self._recordings[kind].logits
