"""Keep a message's words from being read as special tokens.

A few letters go into each spelling of such a token, so that the tokenizer does not match it. A
normaliser takes them out again, and the spelling is then tokenised as any other text is.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import tokenizers

ESCAPE = "zq7es4kp"
"""Letters and digits pass through a template's `trim` and `tojson` unchanged."""


class Escaper:
    def __init__(self, spellings: Collection[str]) -> None:
        longer = sorted(each for each in spellings if len(each) > 1)
        firsts = {each[0] for each in longer}
        starts = (
            f"{re.escape(first)}(?={'|'.join(re.escape(x[1:]) for x in longer if x[0] == first)})"
            for first in sorted(firsts)
        )
        self._starts = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """A copy of text, or of a structure that holds text."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, dict):
            return {
                key if key.isidentifier() else self(key): each if key == "role" else self(each)
                for key, each in value.items()
            }
        return [self(each) for each in value] if isinstance(value, list) else value


def unescaping(backend: tokenizers.Tokenizer, spellings: Collection[str]) -> tokenizers.Tokenizer:
    """The same tokenizer, for text in which these spellings may be escaped."""
    described = json.loads(backend.to_str())
    for token in described["added_tokens"]:
        token["normalized"] &= token["content"] not in spellings
    removal = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
    steps = [removal, *filter(None, [described["normalizer"]])]
    described["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return tokenizers.Tokenizer.from_str(json.dumps(described))
