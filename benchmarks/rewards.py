"""Rewards for the benchmarks, which both Paceline and TRL take."""

import zlib
from typing import Any


def scrambled(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Different completions differ in it, so no group is spared its update for want of a signal."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def constant(completions: list[Any], **_: Any) -> list[float]:
    """Nothing is updated, so two runs sample from the same weights."""
    return [0.0] * len(completions)
