"""A data file, opened as people save it."""

import codecs
import gzip
import hashlib
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from paceline.data.files.line_slices import slice_of_lines
from paceline.spec.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMATS = {
    ".csv": "table",
    ".idx": "megatron",
    ".json": "json",
    ".jsonl": "json",
    ".md": "text",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".text": "text",
    ".tsv": "table",
    ".txt": "text",
}
RECIPE = "paceline-recipe.json"
"""Marks a folder of tokens."""

_SAMPLED_BYTES = 1 << 20
_ZSTANDARD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # the second, from pzstd


@dataclass(frozen=True)
class DataFile:
    path: Path
    share: tuple[int, int] = (0, 1)
    """Which of how many slices of it is meant."""

    def __str__(self) -> str:
        here = Path.cwd()
        return str(self.path.relative_to(here) if self.path.is_relative_to(here) else self.path)

    @property
    def address(self) -> str:
        """The same from every working directory."""
        return str(self.path)

    @property
    def format(self) -> str | None:
        return FORMATS.get(Path(re.sub(r"\.(gz|zstd?)$", "", self.path.name.lower())).suffix)

    def beside(self, suffix: str) -> "DataFile":
        return DataFile(self.path.with_suffix(suffix))

    def mark(self) -> tuple[int, str]:
        """Its size and its version, without reading any of it."""
        with self._named_errors():
            status = self.path.stat()
        return status.st_size, str(status.st_mtime_ns)

    def stamp(self) -> str:
        """Changes whenever the content does, without reading all of a large file.

        The change time cannot be set back, as the modification time can. The two ends of the
        content cover a rewrite within one tick of a coarse file-system clock.
        """
        with self.open_raw() as file:
            status = self.path.stat()
            digest = hashlib.sha256(file.read(_SAMPLED_BYTES))
            file.seek(max(status.st_size - _SAMPLED_BYTES, 0))
            digest.update(file.read(_SAMPLED_BYTES))
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {digest.hexdigest()}"

    @contextmanager
    def open_raw(self) -> Iterator[IO[bytes]]:
        with self._named_errors(), self.path.open("rb") as file:
            yield file

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """The content, unpacked if it is gzip or Zstandard, whatever the file is called."""
        with self.open_raw() as file:
            start = file.read(4)
            file.seek(0)
            if start.startswith(b"\x1f\x8b"):
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file))
            elif _ZSTANDARD.match(start):
                # As `zstd --long` writes.
                widest = {int(zstd.DecompressionParameter.window_log_max): 31}
                yield cast(IO[bytes], zstd.ZstdFile(file, options=widest))
            else:
                is_sliced = self.share[1] > 1 and self.format == "json"
                yield slice_of_lines(file, *self.share) if is_sliced else file

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        """The content without its byte-order mark, and with every kind of line end as `\\n`."""
        with self.open_bytes() as stream:
            try:
                text = io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
            except LookupError:
                raise UserError(f"data.encoding = {encoding!r} is not a known encoding.") from None
            try:
                yield text
            except UnicodeError:
                raise UserError(
                    f"{self}:{_undecodable_line(stream, encoding)}: this is not {encoding} text. "
                    "Save the file as UTF-8, or name its encoding, as with "
                    "--set data.encoding=cp1252 or --set data.encoding=utf-16."
                ) from None

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"{self} cannot be read: {reason}.") from None


def _undecodable_line(stream: IO[bytes], encoding: str) -> int:
    stream.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    while block := stream.read(1 << 16):
        try:
            line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        except UnicodeError:  # as for UTF-16 that has no byte-order mark
            break
    return line
