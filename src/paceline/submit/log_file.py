"""Read a job's log as it grows."""

import codecs
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from paceline.submit.order import Standing

_GLANCE_S, _ASKING_S = 0.25, 5.0


def read_log(path: Path, standing: Callable[[], Standing] | None) -> Iterator[str]:
    """With a way to ask for the job's `standing`, it goes on until the job has ended."""
    decoder, place, asked = codecs.getincrementaldecoder("utf-8")("replace"), 0, -_ASKING_S
    while True:
        if standing and time.monotonic() - asked > _ASKING_S:
            if not standing().is_live:
                standing = None  # so what is there now is read, and is the last
            asked = time.monotonic()
        if path.exists():
            with path.open("rb") as file:  # anew, or a network file system shows the old length
                file.seek(place)
                while block := file.read(1 << 16):
                    yield decoder.decode(block)
                place = file.tell()
        if standing is None:
            return
        time.sleep(_GLANCE_S)
