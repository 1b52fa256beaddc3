"""Decode a few sequences on a CPU from a tape, as Python would take half of such a step."""

from typing import Any, NamedTuple

from torch import Tensor

from paceline.model.context import Context
from paceline.model.decoder import Decoder
from paceline.runtime.tape import Tape

MOST_TAPED_ROWS = 8


class _Recording(NamedTuple):
    tape: Tape
    inputs: list[Tensor]
    logits: Tensor


class TapedDecoder:
    """Attention and adapters differ from step to step, and so stay live."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._recordings: dict[tuple[int, bool], _Recording] = {}
        self._now: Any = None

    def __call__(self, tokens: Tensor, context: Context) -> Tensor:
        self._now, inputs = context, [tokens, *context.rotation]
        if (kind := (len(tokens), context.adapt is None)) in self._recordings:
            tape, recorded, logits = self._recordings[kind]
            for old, new in zip(recorded, inputs, strict=True):
                old.copy_(new)
            tape.play()
            return logits
        tape = Tape()
        attend = tape.live(lambda *given: self._now.attend(*given))
        adapt = context.adapt and tape.live(lambda *given: self._now.adapt(*given))
        with tape:
            logits = self._decoder(
                tokens, Context(context.rotation, attend, context.read_out, adapt=adapt)
            )
        self._recordings[kind] = _Recording(tape, inputs, logits)
        return self._recordings[kind].logits
