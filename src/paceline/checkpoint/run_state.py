"""What a run's checkpoint holds beside its tensors."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from paceline.checkpoint.export import Description
from paceline.checkpoint.reader import Checkpoint
from paceline.checkpoint.storage import place_name
from paceline.data.loading.sampler import DataPosition
from paceline.spec.credentials import redacted
from paceline.spec.settings.sections import RunSettings

_MODEL_FILES = "model/"


class Progress(DataPosition, frozen=True):
    """The schedule and the order of the examples are functions of these."""

    optimizer_steps: int = 0
    """Skipped steps do not count."""
    skipped_in_a_row: int = 0
    deferred: tuple[int, ...] = ()
    """The positions of the prompts that tail batching has put off."""
    best: tuple[int, float] | None = None
    """The step with the best held-out figure, and that as a loss."""

    def forked(self, examples: int) -> "Progress":
        own = {"examples": examples, "best": None, "skipped_in_a_row": 0}
        return self.model_copy(update=own | ({} if examples == self.examples else {"deferred": ()}))


class RunState(BaseModel, frozen=True):
    progress: Progress
    settings: RunSettings
    digests: dict[str, str]
    """Of the inputs that are not stored: the `data`, `weights` that are read again, `rewards`."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "RunState | None":
        """None for a checkpoint of someone's own training loop."""
        stored = checkpoint.state.get("run")
        return None if stored is None else cls.model_validate(stored)

    def was_saved_in(self, place: str) -> bool:
        """Whether that is the `checkpoint.dir` of the run that saved it."""
        own = self.settings.checkpoint.dir
        return own is not None and place_name(own) == place_name(place)

    def dump(self) -> dict[str, Any]:
        return {"step": self.progress.step, "run": redacted(self.model_dump(mode="json"))}


def attached(description: Description) -> dict[str, bytes]:
    """The files that let a checkpoint be exported with nothing else at hand."""
    return {_MODEL_FILES + name: content for name, content in description.files.items()}


def model_files(checkpoint: Checkpoint) -> Mapping[str, bytes]:
    names = (name for name in checkpoint.files if name.startswith(_MODEL_FILES))
    return {name.removeprefix(_MODEL_FILES): checkpoint.file(name) for name in names}
