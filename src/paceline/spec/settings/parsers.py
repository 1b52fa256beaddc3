"""Read the settings that are written as text: ranges of nodes, addresses and lists of steps."""

import re

DEFAULT_PORT = 29400
_MOST_PROFILED_STEPS = 100

_NODES = re.compile(r"([1-9]\d{0,5})(?::([1-9]\d{0,5}))?")
_STEPS = re.compile(r"([1-9]\d{0,11})(?:[-:](\d{1,12}))?")
_ADDRESS = re.compile(r"(?:\[([\da-fA-F:.]+)]|([\w.-]{1,253}))(?::([1-9]\d{0,4}))?")


def read_node_range(text: str) -> tuple[int, int]:
    match = _NODES.fullmatch(text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ValueError("give a count, or the fewest and the most, as in 2:4")
    return int(match[1]), int(match[2] or match[1])


def read_address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not match or int(match[3] or 0) > 65535:
        raise ValueError("give HOST or HOST:PORT")
    return match[1] or match[2], int(match[3] or DEFAULT_PORT)


def read_listening_address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(f"127.0.0.1:{text}" if text.isdecimal() else text)
    if not match or not 0 < int(match[3] or 0) <= 65535:
        raise ValueError("give PORT or HOST:PORT")
    return match[1] or match[2], int(match[3])


def read_steps(text: str) -> list[range]:
    matches = [_STEPS.fullmatch(each.strip()) for each in text.split(",")]
    steps = [range(int(x[1]), int(x[2] or x[1]) + 1) if x else range(0) for x in matches]
    if not all(steps) or sum(map(len, steps)) > _MOST_PROFILED_STEPS:
        raise ValueError(f"give up to {_MOST_PROFILED_STEPS} steps, as in 10-12 or 5,500")
    return steps
