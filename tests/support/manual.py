"""The commands and programs that the README and the docs show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for kind, text in _FENCE.findall(PAGES[page].read_text()) if kind == language]


def prose(page):
    return _FENCE.sub("", PAGES[page].read_text())


def commands(page, start="paceline "):
    """Those on indented lines of their own, without their comments."""
    lines = re.findall(r"^    (\S.*?)(?: +# .*)?$", prose(page), re.MULTILINE)
    return [line for line in lines if line.startswith(start)]
