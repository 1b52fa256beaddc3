"""Turn what the user typed after `--data` into files, and open them as people save them."""

import codecs
import glob
import gzip
import hashlib
import io
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from paceline.data.line_slices import slice_of_lines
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
_KNOWN = f"Paceline reads {', '.join(FORMATS)}, plain or with .gz or .zst"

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
        except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"{self} cannot be read: {reason}.") from None


def find_files(pattern: str) -> tuple[list[DataFile], list[DataFile]]:
    """The data files that a file, folder or glob names, in order, and the files passed over."""
    path = Path(pattern).expanduser().absolute()
    if (index := Path(f"{str(path).removesuffix('.bin')}.idx")).is_file():  # as Megatron names it
        return [DataFile(index)], []
    if path.is_file():
        if DataFile(path).format is None:
            raise UserError(f"{pattern} has an ending that names no format. {_KNOWN}.")
        return [DataFile(path)], []
    if path.exists() and not path.is_dir():
        raise UserError(f"{pattern} is not a regular file. Save its content to one first.")
    found = glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207
    matches = [path] if path.is_dir() else [Path(each).absolute() for each in found]
    files = {DataFile(file): x for file, x in sorted(dict(_files_under(matches)).items())}
    return sort_out(pattern, files, path.is_dir())


def sort_out(
    pattern: str, files: Mapping[DataFile, bool], exists: bool
) -> tuple[list[DataFile], list[DataFile]]:
    """`files` says of each whether it was found in a folder, and not by its own name."""
    taken: list[DataFile] = []
    passed: list[DataFile] = []
    indexed = {file.path.with_suffix(".bin") for file in files if file.format == "megatron"}
    for file, found_in_folder in files.items():
        describes = found_in_folder and _NOT_DATA.fullmatch(file.path.name)
        if file.path not in indexed:
            (taken if file.format and not describes else passed).append(file)
    if not taken:
        problem = f"holds no data files. {_KNOWN}" if passed or exists else "does not exist"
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
            is_ours = {"run.toml", "events.jsonl"} <= {*files} or RECIPE in files
            if folder.resolve() in seen or is_ours:
                inner.clear()  # a loop of links, a run's own records, or prepared tokens
                continue
            seen.add(folder.resolve())
            inner[:] = sorted(filter(is_shown, inner))
            yield from (
                (folder / f, True) for f in filter(is_shown, files) if (folder / f).is_file()
            )


def is_shown(name: str) -> bool:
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


def made_absolute(pattern: str) -> str:
    """For a file, a folder or a glob."""
    path = Path(pattern).expanduser()
    is_plain = path.exists() or Path(f"{path}.idx").exists()
    return str(path.absolute() if is_plain else Path(glob.escape(str(Path.cwd()))) / path)
