"""A node's own copy of the newest data files that its ranks wrote, in memory or on NVMe.

Whatever is read from it is verified against the stored checkpoint's checksums. So it needs no
commit and no fsync, and a copy that is stale, truncated or gone only costs time.
"""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from paceline.checkpoint.format import checksum
from paceline.checkpoint.storage import Blocks, read_file, step_folder

logger = logging.getLogger(__name__)


class FastTier:
    def __init__(self, folder: str | os.PathLike[str], place: str) -> None:
        """`place` is the storage that this mirrors, so that several runs can share a folder."""
        self._path = Path(folder).expanduser() / f"paceline-{checksum([os.fsencode(place)])}"
        self._has_warned = False

    def mirrored(self, step: int, file: str, blocks: Blocks) -> Iterator[bytes | memoryview]:
        """Pass the blocks on, and keep a copy of them."""
        path, rest = self._path / step_folder(step) / file, iter(blocks)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as stream:
                for block in rest:
                    yield block
                    stream.write(block)
        except OSError as error:
            with suppress(OSError):
                path.unlink()
            if not self._has_warned:
                logger.warning(
                    "The fast tier %s cannot be written: %s.", self._path, error.strerror
                )
            self._has_warned = True
        yield from rest

    def read(self, step: int, file: str, start: int, into: Sequence[memoryview]) -> bool:
        with suppress(OSError):
            read_file(self._path / step_folder(step) / file, start, into)
            return True
        return False

    def keep_only(self, step: int) -> None:
        for folder in self._path.glob("step-*"):
            if folder.name < step_folder(step):  # a neighbor may have begun a later one
                shutil.rmtree(folder, ignore_errors=True)

    def clear(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)
