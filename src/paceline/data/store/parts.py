"""Split sources into parts that are tokenized independently. The split depends only on files."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from paceline.data.files.data_file import DataFile, is_json_lines, lines_before
from paceline.data.files.readers import Source, files_of

_MIN_BYTES, _MAX_BYTES = 2 << 20, 512 << 20  # of a part
_USUAL_PARTS = 1024


class DataPart(NamedTuple):
    name: str  # a hash of the files' sizes and versions, so a part that exists is never out of date
    sources: list[Source]  # several whole sources, or a slice of one


def split_into_parts(sources: Sequence[Source], encoding: str) -> list[DataPart]:
    marks = [[(each.address, *each.mark()) for each in files_of(source)] for source in sources]
    sizes = [sum(size for _, size, _ in each) for each in marks]
    usual = 1 << (sum(sizes) // _USUAL_PARTS).bit_length()  # so that an edit seldom moves a cut
    most = min(max(usual, _MIN_BYTES), _MAX_BYTES)
    groups: list[list[tuple[Source, object]]] = []
    room = 0
    for source, mark, size in zip(sources, marks, sizes, strict=True):
        if size > most and isinstance(source, DataFile) and _can_slice(source, encoding):
            count, room = -(-size // most), 0
            shares = [(number, count) for number in range(count)]
            groups += [[(dataclasses.replace(source, share=x), (mark, x))] for x in shares]
            continue
        if size >= room:
            groups.append([])
            room = most
        groups[-1].append((source, mark))
        room -= size
    names = (xxhash.xxh3_64_hexdigest(ascii([x for _, x in each]).encode()) for each in groups)
    return [
        DataPart(f"part-{name}", [source for source, _ in each])
        for name, each in zip(names, groups, strict=True)
    ]


def with_file_line_numbers(text: str, part: DataPart) -> str:
    """Convert a message's line numbers from slice to file. This reads all earlier slices."""
    file = part.sources[0]
    if not isinstance(file, DataFile) or not file.share[0] or file.format != "json":
        return text
    with file.open_raw() as stream:
        before = lines_before(stream, *file.share)
    return re.sub(rf"(?<={re.escape(str(file))}:)\d+", lambda x: str(int(x[0]) + before), text)


def _can_slice(file: DataFile, encoding: str) -> bool:
    if file.format != "json":
        return file.path.suffix.lower() in (".parquet", ".idx")
    with file.open_raw() as stream:
        return encoding == "utf-8" and is_json_lines(stream)
