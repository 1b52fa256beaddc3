"""Data sets on the Hugging Face Hub, read through `datasets`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from paceline.data.files.data_file import DataFile
from paceline.spec.errors import UserError, require_extra
from paceline.spec.model.source import HUB_NAME


@dataclass(frozen=True)
class HubDataset:
    """`owner/name`, `owner/name:split` or `owner/name:subset:split`, optionally after `hf:`."""

    reference: str

    def __str__(self) -> str:
        return self.reference

    @staticmethod
    def is_named_by(text: str) -> bool:
        """True unless the text could as well be a path, even a mistyped one."""
        name = Path(text.partition(":")[0])
        if "://" in text or Path(f"{text}.idx").exists():
            return False
        return text.startswith("hf:") or bool(
            HUB_NAME.fullmatch(name.as_posix())
            and not name.parent.exists()
            and DataFile(name).format is None
            and not text.startswith(".")
        )

    @property
    def address(self) -> str:
        return self.reference

    def mark(self) -> tuple[int, str]:
        return self._dataset.data.nbytes, self.stamp()

    def stamp(self) -> str:
        return str(self._dataset._fingerprint)  # the key of datasets' own cache

    def records(self) -> Iterator[dict[str, Any]]:
        yield from self._dataset

    @cached_property
    def _dataset(self) -> Any:
        require_extra("datasets", f"{self} is not a path here, and reading it from the Hub")
        import datasets

        name, *rest = self.reference.removeprefix("hf:").split(":", 2)
        split = rest.pop() if rest else "train"
        try:
            return datasets.load_dataset(name, *rest, split=split)
        except Exception as error:  # datasets raises a dozen unrelated types
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"{self} could not be loaded as a Hub data set: {reason}") from None
