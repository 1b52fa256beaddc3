"""Count what happened to the rows, so that none is dropped or cut in silence."""

from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["empty", "too_long", "cut", "rewritten", "title"]

_DESCRIPTIONS: dict[Outcome, str] = {
    "empty": "Rows left out because they are empty or have no reply",
    "too_long": "Rows left out because they are longer than --seq-len {seq_len}",
    "cut": "Rows cut to --seq-len {seq_len}, which lose the end of a reply",
    "rewritten": "Rows whose reasoning the chat template leaves out in part",
    "title": "Lines passed over above a table's header",
}


@dataclass
class Summary:
    rows: int = 0
    counts: dict[Outcome, int] = field(default_factory=dict)
    first_places: dict[Outcome, str] = field(default_factory=dict)
    plain_template: bool = False
    """Whether chats were laid out with the plain template, for want of the model's own."""

    def count(self, outcome: Outcome, place: str, times: int = 1) -> None:
        self.counts[outcome] = self.counts.get(outcome, 0) + times
        self.first_places.setdefault(outcome, place)

    def notices(self, seq_len: int) -> list[str]:
        notices = [
            f"{description.format(seq_len=seq_len)}: {self.counts[outcome]:,} "
            f"(the first is {self.first_places[outcome]})."
            for outcome, description in _DESCRIPTIONS.items()
            if outcome in self.counts
        ]
        if self.plain_template:
            notices.append(
                "The model has no chat template, so chats are laid out as "
                "'User: ...' and 'Assistant: ...'. That template is saved with the result."
            )
        return notices
