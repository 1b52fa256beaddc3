"""Decide what becomes of a column, a message's key or a content part that no example uses.

It is blank, it is harmless, `data.ignore` names it, or it stops the run.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Literal

from paceline.data.formats.cells import is_blank
from paceline.spec.errors import UserError

Owner = Literal["chat", "text", "pair", "prompt", "message", "file"]
"""What a field belongs to: a row of some kind, a message or a part of one, or a whole file."""

_ANYWHERE = (
    r"(\w+_)?(id|idx|index|uu?id|hash)|index_level_\d+|unnamed_\d+"  # which row it is
    r"|(data_)?source|dataset(_name)?|subset|split|url|licen[cs]e|author|model|version"
    r"|timestamp|date|time|(created|updated|modified)(_at)?"
    r"|lang(uage)?|category|topic|subject|domain|type|level|difficulty|ability|tags"
    r"|meta(data)?|extra_info|remarks?|notes?|comments?|length|\w+_count|num_[a-z]+s|model_name"
    r"|parallel_tool_calls"
)
HARMLESS: dict[Owner, str] = {
    "chat": _ANYWHERE,
    "text": rf"{_ANYWHERE}|title|dump|(file_)?path|file_?name|(\w+_)?score",
    "pair": rf"{_ANYWHERE}|(chosen|rejected)_\w*(score|rating|model)|score_(chosen|rejected)",
    # A prompt's row may hold replies, which the model is not to see.
    "prompt": rf"{_ANYWHERE}|(\w+_)?(chosen|rejected)(_\w+)?|solution|answer|reasoning|agent_name",
    "message": rf"{_ANYWHERE}|name|cache_control",
    "file": rf"{_ANYWHERE}|name|title|description|info|count|total|status",
}
"""Patterns of the names that say where a row is from, and not what it should teach."""

_MEDIA = r"(image|video|audio)s?(_url|_path)?|input_(image|audio)"
_REASONS = {
    _MEDIA: "Paceline trains on text alone.",
    r"label|kto_tag|score|rating|reward|(is_)?correct": (
        "If it marks bad replies, take those rows out: every reply would be learned."
    ),
    r"(\w+_)?(chosen|rejected)(_\w+)?": "Pairs are for `train --objective dpo`.",
}
_MOST_NAMED = 20


class UnusedError(UserError):
    """A row is refused for something that `data.ignore` can leave out, by these names."""

    def __init__(self, problem: str, names: Sequence[str]) -> None:
        super().__init__(problem)
        self.names = names


def require_harmless(unused: Mapping[str, Any], owner: Owner, what: str) -> None:
    """`unused` is without what `data.ignore` names. `what` is "column", "key" or the like."""
    names = [k for k, value in unused.items() if not (is_harmless(k, owner) or is_blank(value))]
    if names:
        raise refusal(names, what)


def refusal(names: Collection[str], what: str, way_to_use: str = "") -> UnusedError:
    names = [name[:80] for name in names][:_MOST_NAMED]
    reasons = [why for x, why in _REASONS.items() if any(re.fullmatch(x, _words(n)) for n in names)]
    problem = f"the {what}{'s' * (len(names) > 1)} {', '.join(names)} would not be used."
    return UnusedError(" ".join(filter(None, [problem, *reasons, way_to_use])), names)


@contextmanager
def at_place(place: str, ignored: Sequence[str]) -> Iterator[None]:
    """Say in an error which row it is of, and how to go on without what was not used."""
    try:
        yield
    except UnusedError as error:
        way_out = flag("data.ignore", [*ignored, *error.names])
        raise UserError(f"{place}: {error} To go on without that, add {way_out}.") from None
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def flag(setting: str, value: str | list[str]) -> str:
    """As it is typed into a shell."""
    words = [value] if isinstance(value, str) else value
    if all(re.fullmatch(r"[A-Za-z_][\w.-]*", word, re.ASCII) for word in words):
        return f"--set {setting}={','.join(words)}"
    quoted = json.dumps(value, ensure_ascii=False).replace("'", r"\u0027")
    return f"--set '{setting}={quoted}'"


@lru_cache(1024)
def is_harmless(name: str, owner: Owner) -> bool:
    return re.fullmatch(HARMLESS[owner], _words(name)) is not None


def is_media(name: str) -> bool:
    return re.fullmatch(_MEDIA, _words(name)) is not None


def _words(name: str) -> str:
    """`createdAt`, `Created at` and `__created_at__` are all `created_at`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200]))).lower()
