"""Turn what the user typed after `--data` into files, and open them as people save them."""

import codecs
import glob
import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from paceline.spec.errors import UserError

FORMATS = {
    ".csv": "table",
    ".json": "json",
    ".jsonl": "json",
    ".md": "text",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".text": "text",
    ".tsv": "table",
    ".txt": "text",
}
_KNOWN = f"Paceline reads {', '.join(FORMATS)}, plain or with .gz"

# Files that describe a data set and sit beside it.
_NOT_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?|dataset_dict)(\.\w+)?", re.IGNORECASE)

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SAMPLED_BYTES = 1 << 20


@dataclass(frozen=True)
class DataFile:
    path: Path

    def __str__(self) -> str:
        here = Path.cwd()
        return str(self.path.relative_to(here) if self.path.is_relative_to(here) else self.path)

    @property
    def format(self) -> str | None:
        return FORMATS.get(Path(self.path.name.lower().removesuffix(".gz")).suffix)

    def stamp(self) -> str:
        """Changes whenever the content does, without reading all of a large file.

        The change time cannot be set back, as the modification time can. The two ends of the
        content cover a rewrite within one tick of a coarse file-system clock.
        """
        with self._named_errors(), self.path.open("rb") as file:
            status = self.path.stat()
            digest = hashlib.sha256(file.read(_SAMPLED_BYTES))
            file.seek(max(status.st_size - _SAMPLED_BYTES, 0))
            digest.update(file.read(_SAMPLED_BYTES))
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {digest.hexdigest()}"

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """The content, unzipped if it is gzip, whatever the file is called."""
        with self._named_errors(), self.path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        """The content without its byte-order mark, and with every kind of line end as `\\n`."""
        with self.open_bytes() as stream:
            start = stream.read(4)
            stream.seek(0)
            marked = (name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark))
            encoding = next(marked, encoding)
            try:
                text = io.TextIOWrapper(stream, encoding)
            except LookupError:
                raise UserError(f"data.encoding = {encoding!r} is not a known encoding.") from None
            try:
                yield text
            except UnicodeDecodeError:
                raise UserError(
                    f"{self}:{_undecodable_line(stream, encoding)}: this is not {encoding} text. "
                    "Save the file as UTF-8, or name its encoding: --set data.encoding=cp1252."
                ) from None

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"{self} cannot be read: {reason}.") from None


def find_files(pattern: str) -> tuple[list[DataFile], list[DataFile]]:
    """The data files that a file, folder or glob names, in order, and the files passed over."""
    path = Path(pattern).expanduser().absolute()
    if path.is_file():
        if DataFile(path).format is None:
            raise UserError(f"{pattern} has an ending that names no format. {_KNOWN}.")
        return [DataFile(path)], []
    if path.exists() and not path.is_dir():
        raise UserError(f"{pattern} is not a regular file. Save its content to one first.")
    found = glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207
    matches = [path] if path.is_dir() else [Path(each).absolute() for each in found]
    taken: list[DataFile] = []
    passed: list[DataFile] = []
    for file, found_in_folder in sorted(dict(_files_under(matches)).items()):
        describes = found_in_folder and _NOT_DATA.fullmatch(file.name)
        (taken if DataFile(file).format and not describes else passed).append(DataFile(file))
    if not taken:
        problem = f"holds no data files. {_KNOWN}" if passed or path.is_dir() else "does not exist"
        raise UserError(f"{pattern} {problem}.")
    return taken, passed


def _files_under(paths: Iterable[Path]) -> Iterator[tuple[Path, bool]]:
    for path in paths:
        if not path.is_dir():
            yield path, False
            continue
        seen = set()
        for name, inner, files in os.walk(path, followlinks=True):
            folder = Path(name)
            if folder.resolve() in seen or {"run.toml", "events.jsonl"} <= set(files):
                inner.clear()  # a loop of links, or a run's own records
                continue
            seen.add(folder.resolve())
            inner[:] = sorted(filter(_is_shown, inner))
            yield from (
                (folder / f, True) for f in filter(_is_shown, files) if (folder / f).is_file()
            )


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__"))


def _undecodable_line(stream: IO[bytes], encoding: str) -> int:
    stream.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    while block := stream.read(1 << 16):
        try:
            line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
    return line
