"""Storage for a series of checkpoints, on a disk or in an object store. Commits are atomic."""

import ctypes
import os
import re
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.spec.credentials import without_credentials
from paceline.spec.errors import CheckpointError, RunError, UserError
from paceline.spec.run.folder import MANIFEST

STEP_FOLDER = re.compile(r"step-(\d{8,})")
_LARGE_BLOCK_BYTES = 1 << 20
_SYNC_FILE_RANGE_WRITE = 2  # from Linux's fcntl.h

Blocks = Iterable[bytes | memoryview]


def step_folder(step: int) -> str:
    return f"step-{step:08d}"


def is_url(place: str) -> bool:
    return "://" in place


def place_name(place: str) -> str:
    """A normalized name for a path or URL, without credentials."""
    text = without_credentials(place).removeprefix("file://")
    return text.rstrip("/") if is_url(text) else str(Path(text).expanduser().resolve())


def open_storage(place: str | os.PathLike[str]) -> "Storage":
    text = os.fspath(place).removeprefix("file://")
    return ObjectStore(text) if is_url(text) else Folder(Path(text).expanduser().absolute())


@contextmanager
def wrap_errors(message: str, kind: type[Exception] = CheckpointError) -> Iterator[None]:
    """Raise this `kind` of error for any failure, as S3's clients have errors of their own."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise kind(f"{message}: {reason.rstrip('.')}.") from error


class Storage(ABC):
    place: str

    def name(self, step: int) -> str:
        return f"{self.place}/{step_folder(step)}"

    @abstractmethod
    def prepare(self) -> None:
        """Create the storage, and check that it can be written."""

    @abstractmethod
    def get(self, file: str) -> bytes | None:
        """Read a small file beside the steps, or return None if it is missing."""

    @abstractmethod
    def put(self, file: str, content: bytes, replaces: bool) -> None:
        """Write a small file. Unless it `replaces`, an existing one raises `FileExistsError`."""

    @abstractmethod
    def sweep(self) -> None:
        """Remove the uncommitted steps that killed writers left."""

    @abstractmethod
    def steps(self) -> list[int]:
        """The committed steps, oldest first."""

    @abstractmethod
    def write(self, step: int, file: str, blocks: Blocks) -> None:
        """Durably write a file of a step that is not yet committed."""

    @abstractmethod
    def commit(self, step: int, manifest: bytes) -> None: ...

    @abstractmethod
    def sizes(self, step: int) -> dict[str, int]:
        """The sizes of a step's files by name, whether or not it is committed."""

    @abstractmethod
    def read(self, step: int, file: str, start: int, into: Sequence[memoryview]) -> None:
        """Fill these buffers in turn, as far as the file goes."""

    @abstractmethod
    def remove(self, step: int) -> None: ...

    @abstractmethod
    def set_aside(self, step: int) -> None:
        """Take a damaged step out of the series, but keep its files."""


class Folder(Storage):
    """A step is written under a hidden name, and committed by renaming it."""

    def __init__(self, path: Path) -> None:
        self._path, self.place = path, str(path)

    def prepare(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._path).close()

    def get(self, file: str) -> bytes | None:
        return (self._path / file).read_bytes() if (self._path / file).is_file() else None

    def put(self, file: str, content: bytes, replaces: bool) -> None:
        with (self._path / file).open("wb" if replaces else "xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())

    def sweep(self) -> None:
        for partial in self._path.glob(".step-*.partial"):
            shutil.rmtree(partial, ignore_errors=True)

    def steps(self) -> list[int]:
        entries = self._path.iterdir() if self._path.exists() else ()
        return _steps(entry.name for entry in entries)

    def write(self, step: int, file: str, blocks: Blocks) -> None:
        path = self._partial(step) / file
        self._partial(step).mkdir(exist_ok=True)  # but not the series, if that has been moved away
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            for block in blocks:
                stream.write(block)
                if len(block) >= _LARGE_BLOCK_BYTES:
                    _start_writeback(stream.fileno())
            stream.flush()
            os.fsync(stream.fileno())

    def commit(self, step: int, manifest: bytes) -> None:
        self.write(step, MANIFEST, [manifest])
        for folder, _, _ in os.walk(self._partial(step)):
            sync_folder(folder)
        self._partial(step).rename(self._whole(step))
        sync_folder(self._path)

    def sizes(self, step: int) -> dict[str, int]:
        folder = self._whole(step) if self._whole(step).exists() else self._partial(step)
        files = filter(Path.is_file, folder.rglob("*"))
        return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}

    def read(self, step: int, file: str, start: int, into: Sequence[memoryview]) -> None:
        read_file(self._whole(step) / file, start, into)

    def remove(self, step: int) -> None:
        if self._whole(step).exists():
            self._whole(step).rename(self._partial(step))
        shutil.rmtree(self._partial(step), ignore_errors=True)

    def set_aside(self, step: int) -> None:
        aside = self._path / f"damaged-{step_folder(step)}"
        shutil.rmtree(aside, ignore_errors=True)
        self._whole(step).rename(aside)

    def _whole(self, step: int) -> Path:
        return self._path / step_folder(step)

    def _partial(self, step: int) -> Path:
        return self._path / f".{step_folder(step)}.partial"


class LoneFolder(Folder):
    """A single checkpoint in a folder of any name, for reading."""

    def name(self, step: int) -> str:
        return self.place

    def steps(self) -> list[int]:
        return [0]

    def _whole(self, step: int) -> Path:
        return self._path


class ObjectStore(Storage):
    """Object stores cannot rename, but write objects atomically. The manifest is the commit."""

    _SET_ASIDE = "damaged.json"

    def __init__(self, url: str) -> None:
        import fsspec

        self.place = without_credentials(url).rstrip("/")
        try:
            self._files, self._root = fsspec.url_to_fs(url.rstrip("/"), use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UserError(f"{url} cannot be opened: {error}") from None

    def prepare(self) -> None:
        self._files.pipe_file(f"{self._root}/.writable", b"")
        self._files.rm_file(f"{self._root}/.writable")

    def get(self, file: str) -> bytes | None:
        try:
            return bytes(self._files.cat_file(f"{self._root}/{file}"))
        except FileNotFoundError:
            return None

    def put(self, file: str, content: bytes, replaces: bool) -> None:
        mode = "overwrite" if replaces else "create"
        self._files.pipe_file(f"{self._root}/{file}", content, mode=mode)

    def sweep(self) -> None:
        for step in _steps(file.partition("/")[0] for file in self._listing(self._root)):
            if not {MANIFEST, self._SET_ASIDE} & self.sizes(step).keys():
                self.remove(step)

    def steps(self) -> list[int]:
        return _steps(file.removesuffix(f"/{MANIFEST}") for file in self._listing(self._root))

    def write(self, step: int, file: str, blocks: Blocks) -> None:
        with self._files.open(self._key(step, file), "wb") as stream:
            for block in blocks:
                stream.write(block)

    def commit(self, step: int, manifest: bytes) -> None:
        self._files.pipe_file(self._key(step, MANIFEST), manifest)

    def sizes(self, step: int) -> dict[str, int]:
        return self._listing(f"{self._root}/{step_folder(step)}")

    def read(self, step: int, file: str, start: int, into: Sequence[memoryview]) -> None:
        if length := sum(map(len, into)):
            key = self._key(step, file)
            raw = memoryview(self._files.cat_file(key, start=start, end=start + length))
            for buffer in into:
                block, raw = raw[: len(buffer)], raw[len(buffer) :]
                buffer[: len(block)] = block

    def remove(self, step: int) -> None:
        for file in sorted(self.sizes(step), key=lambda file: file != MANIFEST):
            self._files.rm_file(self._key(step, file))

    def set_aside(self, step: int) -> None:
        manifest = self._key(step, MANIFEST)
        self._files.pipe_file(self._key(step, self._SET_ASIDE), self._files.cat_file(manifest))
        self._files.rm_file(manifest)

    def _key(self, step: int, file: str) -> str:
        return f"{self._root}/{step_folder(step)}/{file}"

    def _listing(self, prefix: str) -> dict[str, int]:
        found = self._files.find(prefix, detail=True)
        return {key.removeprefix(f"{prefix}/"): entry["size"] for key, entry in found.items()}


def read_file(path: Path, start: int, into: Sequence[memoryview]) -> None:
    with path.open("rb") as stream:
        stream.seek(start)
        for buffer in into:
            stream.readinto(buffer)


def sync_folder(path: str | Path) -> None:
    """A new or renamed entry outlasts a power cut only once its folder is synced."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _start_writeback(descriptor: int) -> None:
    """Start the disk's writeback now, so that it overlaps with copying the rest."""
    if sys.platform == "linux":
        whole_file = (ctypes.c_int64(0), ctypes.c_int64(0))
        ctypes.CDLL(None).sync_file_range(descriptor, *whole_file, _SYNC_FILE_RANGE_WRITE)


def _steps(names: Iterable[str]) -> list[int]:
    return sorted({int(match[1]) for match in map(STEP_FOLDER.fullmatch, names) if match})
