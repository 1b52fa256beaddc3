"""Decide which rank writes each chunk, and where in its file."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from paceline.checkpoint.chunks import Chunk
from paceline.checkpoint.format import Record, frame
from paceline.spec.errors import CheckpointError


def plan_records(holdings: Sequence[Sequence[Chunk]]) -> list[list[Record]]:
    """Each rank's records, given its chunks. A replicated chunk goes to the least loaded rank."""
    holders: dict[Chunk, list[int]] = defaultdict(list)
    for rank, chunks in enumerate(holdings):
        for chunk in chunks:
            holders[chunk].append(rank)
    _require_whole(holders)
    records: list[list[Record]] = [[] for _ in holdings]
    ends = [0] * len(holdings)
    for chunk in sorted(holders, key=lambda chunk: (len(holders[chunk]), -chunk.nbytes)):
        rank = min(holders[chunk], key=ends.__getitem__)
        header, trailer = map(len, frame(chunk.dtype, chunk.shape))
        length = header + chunk.nbytes + trailer
        records[rank].append(Record(chunk, rank, ends[rank], header, length))
        ends[rank] += length
    return records


def _require_whole(chunks: Iterable[Chunk]) -> None:
    held: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
    for chunk in chunks:
        held[chunk.name, chunk.dtype, chunk.full_shape] += math.prod(chunk.shape)
    kinds = Counter(name for name, _, _ in held)
    for (name, _, shape), count in held.items():
        if count != math.prod(shape) or kinds[name] > 1:
            raise CheckpointError(f"The ranks' parts of {name} do not make up one tensor.")
