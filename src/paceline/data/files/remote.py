"""Data files behind a URL, through fsspec."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from paceline.data.files.data_file import DataFile
from paceline.data.files.folders import Split, is_shown, sort_out
from paceline.spec.credentials import without_credentials
from paceline.spec.errors import UserError

_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "created")


@dataclass(frozen=True, kw_only=True)
class RemoteFile(DataFile):
    url: str = field(repr=False)
    size: int
    version: str

    def __str__(self) -> str:
        return self.address

    @property
    def address(self) -> str:
        return without_credentials(self.url)

    def beside(self, suffix: str) -> DataFile:
        place, mark, query = self.url.partition("?")
        url = place.removesuffix(self.path.suffix) + suffix + mark + query
        return next(iter(_listing(url, must_exist=True)[0]))

    def mark(self) -> tuple[int, str]:
        return self.size, self.version

    def stamp(self) -> str:
        return f"{self.size} {self.version}"

    @contextmanager
    def open_raw(self) -> Iterator[IO[bytes]]:
        import fsspec

        with _worded(self.url):
            files, path = fsspec.url_to_fs(self.url)
            file = files.open(path, "rb")
        with self._named_errors(), file:
            yield file


def find_remote_files(pattern: str, split: Split) -> tuple[list[DataFile], list[DataFile]]:
    """As `find_files` does."""
    return sort_out(pattern, *_listing(pattern, must_exist=False), split)


def _listing(pattern: str, must_exist: bool) -> tuple[dict[DataFile, bool], Path | None]:
    """The files and, if the pattern names one, their folder."""
    import fsspec

    with _worded(pattern):
        files, root = fsspec.url_to_fs(pattern, use_listings_cache=False)
        must_exist |= pattern.startswith("http") and "?" in pattern  # a query, and no glob
        is_folder = not must_exist and not any(x in root for x in "*?[") and files.isdir(root)
        if must_exist:
            found = {root: files.info(root)}
        else:
            found = (files.find if is_folder else files.glob)(root, detail=True)
    listed: dict[DataFile, bool] = {
        RemoteFile(
            Path(without_credentials(path).partition("?")[0] if "://" in path else path),
            url=files.unstrip_protocol(path),
            size=facts["size"] or 0,
            version=next((str(facts[key]) for key in _VERSION_KEYS if facts.get(key)), ""),
        ): is_folder
        for path, facts in sorted(found.items())
        if facts["type"] == "file"
        and (not is_folder or all(map(is_shown, path.removeprefix(root).split("/"))))
    }
    return listed, Path(without_credentials(root)) if is_folder else None


@contextmanager
def _worded(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each store's client has errors of its own
        raise UserError(f"{url} cannot be read: {type(error).__name__}: {error}") from None
