"""Turn a completion's tokens into text as they come, and end it at a stop string."""

from collections.abc import Sequence

import tokenizers

_CONTEXT_TOKENS = 4


class TextStream:
    """It holds back half a character, and whatever may be the start of a stop string."""

    def __init__(
        self, backend: tokenizers.Tokenizer, before: Sequence[int], stops: Sequence[str]
    ) -> None:
        """A token's text can depend on those `before` it, as its leading space does."""
        self._backend, self._stops = backend, stops
        self._tokens = list(before[-_CONTEXT_TOKENS:])
        while self._tokens and self._decode(self._tokens).startswith("\ufffd"):
            del self._tokens[0]
        self._shown, self._held = len(self._tokens), ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._tokens.append(token)
        new = self._new_text()
        if not new or new.endswith("\ufffd"):
            # A token may end one character and begin the next, and a stop string may end there.
            whole = new.rstrip("\ufffd")
            return self._release(whole) if self._has_stop(whole) else ""
        self._tokens = self._tokens[self._shown :]
        self._shown = len(self._tokens)
        return self._release(new)

    def end(self) -> str:
        if self.has_stopped:
            return ""
        text = self._release(self._new_text())
        return text + self._held

    def _new_text(self) -> str:
        return self._decode(self._tokens)[len(self._decode(self._tokens[: self._shown])) :]

    def _has_stop(self, new: str) -> bool:
        return any(stop in self._held + new for stop in self._stops)

    def _release(self, new: str) -> str:
        text = self._held + new
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(places)]
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        safe = next(
            (n for n in starts if any(x.startswith(text[n:]) for x in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))
