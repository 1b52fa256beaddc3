"""The template's tokens around the model's turns. Sampled tokens are never retokenized."""

from typing import Any

from paceline.data.formats.messages import Message
from paceline.data.tokenization.prompts import Prompt
from paceline.data.tokenization.tokenizer import Tokenizer
from paceline.rl.episodes import Episode
from paceline.spec.errors import RunError, UserError

_MARK = "zq7tu4rn"


class Turns:
    def __init__(
        self, tokenizer: Tokenizer, stop_ids: set[int], tools: list[Any] | None, seq_len: int
    ) -> None:
        """`tools` are the environment's, for the prompts that list none."""
        self._tokenizer, self._stop_ids, self._seq_len = tokenizer, stop_ids, seq_len
        self._tools = tools

    def opening(self, prompt: Prompt) -> list[int]:
        if prompt.tools or not self._tools:
            return prompt.tokens
        text = self._tokenizer.prompt(prompt.messages, self._tools, prompt.template_args)
        tokens = self._ids(text)
        if len(tokens) >= self._seq_len:
            raise RunError(
                f"With the environment's tools, a prompt has {len(tokens):,} tokens. Raise "
                "--seq-len."
            )
        return tokens

    def text(self, tokens: list[int]) -> str:
        content = tokens[:-1] if tokens[-1] in self._stop_ids else tokens
        return str(self._tokenizer.backend.decode(content, skip_special_tokens=True))

    def between(self, prompt: Prompt, episode: Episode, replies: list[Message]) -> list[int]:
        """The tokens between the end of the model's turn and the start of its next.

        The template renders the replies after a placeholder for that turn, since it may rewrite the
        real one, for example by dropping its reasoning.
        """
        placeholder = episode.messages[-1] | {"content": _MARK}
        placeholder.pop("tool_calls", None)
        messages, tools = [*prompt.messages, placeholder, *replies], prompt.tools or self._tools
        try:
            text = self._tokenizer.prompt(messages, tools, prompt.template_args)
        except UserError as error:
            raise RunError(f"The environment's reply cannot be laid out: {error}") from None
        tokens = self._ids(text.partition(_MARK)[2])
        # The template ends the turn too, perhaps after a space.
        ends = [place for place, token in enumerate(tokens[:2]) if token in self._stop_ids]
        return tokens[ends[0] + 1 :] if ends else tokens

    def _ids(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode([text])[0].ids)
