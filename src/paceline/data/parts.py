"""Cut a corpus into parts that are tokenised apart. The cuts follow from the files alone."""

import dataclasses
import re
from collections.abc import Sequence

from paceline.data.files import DataFile
from paceline.data.line_slices import has_a_row_on_each_line, lines_before
from paceline.data.readers import Source, files_of

Part = list[Source]
"""Some whole sources, or a slice of one."""

_LEAST_BYTES, _MOST_BYTES, _USUAL_PARTS = 8 << 20, 512 << 20, 1024


def cut_into_parts(sources: Sequence[Source], encoding: str) -> list[Part]:
    sizes = [sum(each.mark()[0] for each in files_of(source)) for source in sources]
    most = min(max(sum(sizes) // _USUAL_PARTS, _LEAST_BYTES), _MOST_BYTES)
    parts: list[Part] = []
    room = 0
    for source, size in zip(sources, sizes, strict=True):
        if size > most and isinstance(source, DataFile) and _can_slice(source, encoding):
            count, room = -(-size // most), 0
            parts += [[dataclasses.replace(source, share=(n, count))] for n in range(count)]
            continue
        if size >= room:
            parts.append([])
            room = most
        parts[-1].append(source)
        room -= size
    return parts


def with_true_lines(text: str, part: Part) -> str:
    """A slice's readers count lines from its own start. This must read all that comes before it."""
    file = part[0]
    if not isinstance(file, DataFile) or not file.share[0] or file.format != "json":
        return text
    with file.open_raw() as stream:
        before = lines_before(stream, *file.share)
    return re.sub(rf"(?<={re.escape(str(file))}:)\d+", lambda x: str(int(x[0]) + before), text)


def _can_slice(file: DataFile, encoding: str) -> bool:
    if file.format != "json":
        return file.path.suffix.lower() in (".parquet", ".idx")
    with file.open_raw() as stream:
        return encoding == "utf-8" and has_a_row_on_each_line(stream)
